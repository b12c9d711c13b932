#!/usr/bin/env bash
# Usage: deps.sh GROUP...
# Installs whichever system packages of the groups (build, deb, test, lint) are missing.
set -euo pipefail

# Debian 12 and Ubuntu 24.04 use the same names. curl is for the request that `serve` prints, and
# g++ for nvcc. The tests want promtool from prometheus, and systemd-analyze.
declare -A groups=(
    [build]="ca-certificates curl g++ gcc libc6-dev libcurl4-openssl-dev libgif-dev
             libh2o-evloop-dev libjansson-dev libjpeg-dev libnng-dev libpcre2-dev libpng-dev
             libprotobuf-c-dev libssl-dev libsystemd-dev libutf8proc-dev libwebp-dev pkgconf
             protobuf-c-compiler zlib1g-dev"
    [deb]="dpkg-dev"
    [test]="clang-14 dpkg-dev iproute2 libclang-rt-14-dev libcmocka-dev nftables openssl prometheus
            python3-venv systemd"
    [lint]="clang-format-14 clang-tidy-14 shellcheck"
)
# For the playground's tests, which are skipped without it. Ubuntu has it only as a snap.
if grep -qsx ID=debian /etc/os-release; then
    groups[test]+=" chromium"
fi

wanted=()
for group in "$@"; do
    # shellcheck disable=SC2206 # the list is meant to split into words
    wanted+=(${groups[$group]})
done

if ! command -v apt-get >/dev/null; then
    echo "This system has no apt, so it must already have its own form of: ${wanted[*]}"
    exit 0
fi

missing=()
for package in "${wanted[@]}"; do
    state=$(dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null || true)
    grep -qx installed <<<"$state" || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=()
if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
        echo "Packages are missing. As root, run: apt-get install ${missing[*]}" >&2
        exit 1
    fi
    as_root=(sudo)
fi

echo "Installing the missing packages: ${missing[*]}"
apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
# One broken third-party source fails the update, though the lists that matter have arrived.
"${apt[@]}" update || true
if ! "${apt[@]}" install --yes --no-install-recommends "${missing[@]}"; then
    echo "Tessera builds on Debian 12 and on Ubuntu 24.04 (with universe enabled). Debian 13" \
        "has no h2o: there, use the tarball that 'make dist' makes on Debian 12." >&2
    exit 1
fi
# Debian starts a server as it installs it, which nobody asked for here.
if [[ " ${missing[*]} " == *" prometheus "* && -d /run/systemd/system ]]; then
    "${as_root[@]}" systemctl disable --now prometheus
fi
