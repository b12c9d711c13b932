#!/usr/bin/env bash
# Usage: package.sh TREE VERSION MAINTAINER
# Turns a tree installed with PREFIX=/usr into a .deb beside it. Its libraries come from Debian's
# packages, but for NVIDIA's, which have no one package name.
set -euo pipefail
umask 022

here=$(realpath "$(dirname "$0")")
tree=$(realpath "$1") version=$2 maintainer=$3
architecture=$(dpkg --print-architecture)
cd "$tree"

find usr -type f \( -path 'usr/bin/*' -o -name '*.so' \) \
    -exec strip --strip-unneeded --remove-section=.comment {} +
# Debian 12 keeps units under /lib.
mkdir -p lib DEBIAN ../debian
mv usr/lib/systemd lib
install -D -m 644 -t etc/tessera "$here/../../systemd/tessera.env"
printf '%s\n' "tessera ($version) unstable; urgency=medium" '' "  * Release $version." '' \
    " -- $maintainer  $(date -R -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}")" |
    gzip -9n >usr/share/doc/tessera/changelog.gz

# dpkg-shlibdeps wants to find itself in a source package.
touch ../debian/control
depends=$(cd .. && dpkg-shlibdeps -O "$tree"/usr/bin/* | cut -d= -f2-)
rm -r ../debian

control=$(<"$here/control")
control=${control/@VERSION@/$version}
control=${control/@ARCHITECTURE@/$architecture}
control=${control/@MAINTAINER@/"$maintainer"}
control=${control/@SIZE@/$(du -sk | cut -f1)}
echo "${control/@DEPENDS@/$depends}" >DEBIAN/control
echo /etc/tessera/tessera.env >DEBIAN/conffiles
install -t DEBIAN "$here"/{postinst,prerm,postrm}
find lib usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums
dpkg-deb --root-owner-group --build . "../tessera_${version}_$architecture.deb"
