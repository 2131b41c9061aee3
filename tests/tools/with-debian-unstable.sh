#!/bin/bash
# with-debian-unstable.sh ROOT COMMAND...: runs COMMAND with Debian unstable's Slurm. Needs root and mmdebstrap.
#
# The first call installs Debian unstable into the folder ROOT. COMMAND then runs with that folder as its root, in a
# mount namespace of its own. It keeps this machine's Python and this checkout, so the checkout's .venv works there.
set -euo pipefail
root=$(realpath -m -- "$1") checkout=$(realpath -- "$(dirname "$0")/../..")
python=$(realpath -- "$checkout/.venv/bin/python")

if [[ ! -x $root/usr/sbin/slurmctld ]]; then
    packages=slurmctld,slurmd,slurm-client,munge,iproute2,nftables,procps,util-linux,bsdutils,hostname,e2fsprogs,mount
    packages+=,libexpat1,libffi8,libsqlite3-0,libbz2-1.0,libuuid1
    # mmdebstrap does not read this machine's settings for its mirror.
    mmdebstrap --quiet --variant=apt "--include=$packages" "--aptopt=$(apt-config dump | grep '^Acquire::Check-' || true)" \
        unstable "$root"
fi

# shellcheck disable=SC2016 # expanded by the inner shell
exec unshare --mount bash -ec '
    root=$1 checkout=$2 python=$3 here=$PWD
    mount --rbind "$root" "$root"
    for path in /proc /sys /dev /tmp "$checkout" "$python" "${python%/bin/*}/lib/${python##*/}"; do
        if [[ -d $path ]]; then mkdir -p "$root$path"; else mkdir -p "$root${path%/*}" && touch "$root$path"; fi
        mount --rbind "$path" "$root$path"
    done
    ln -sf "$python" "$root/usr/bin/python3"
    touch "$root/etc/hosts" "$root/etc/resolv.conf"
    cd "$root"
    pivot_root . mnt # After a chroot, nsenter would return to the old root.
    cd "$here"
    exec "${@:4}"
' - "$root" "$checkout" "$python" "${@:2}"
