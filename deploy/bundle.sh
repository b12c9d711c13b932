#!/usr/bin/env bash
# Usage: bundle.sh TREE
# Makes an installed tree self-contained: strips it, and adds the libraries that its programs
# load, with their licences. The host supplies glibc, libstdc++, cuBLAS and the driver.
set -euo pipefail

tree=$1
libraries=$tree/lib/tessera
licences=$tree/share/doc/tessera/licences
mkdir -p "$libraries" "$licences"
find "$tree/bin" "$libraries" -type f -exec strip --strip-unneeded {} +

needed=$(ldd "$tree"/bin/* | awk '$2 == "=>" { print $3 }' | sort -u)
for path in $needed; do
    # dpkg may know the file under /lib or under /usr/lib.
    package=$(dpkg-query --search "${path#/usr}" "/usr${path#/usr}" 2>/dev/null | cut -d: -f1 |
        head -n 1 || true)
    if [[ -z $package ]]; then
        echo "$path comes from no package, so its licence is not known" >&2
        exit 1
    fi
    [[ $package != libc6 ]] || continue
    install -m 644 "$path" "$libraries"
    install -m 644 "/usr/share/doc/$package/copyright" "$licences/$package.txt"
    dpkg-query --show --showformat '${Package} ${source:Package}=${source:Version}\n' "$package"
done | sort -u >"$licences/sources.txt"

# The packages' files refer to these for the full texts.
cp -RL /usr/share/common-licenses "$licences"
