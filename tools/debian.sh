#!/usr/bin/env bash
# Keeps a Debian 13 in a folder, for tools that need a newer Mesa or Wine than the system's. Nothing is installed outside.
#
#   debian.sh install PACKAGE...     makes the folder if need be, installs what is missing, and prints the folder
#   debian.sh run FOLDER... -- ...   runs a command inside, where it sees those folders and the current one
#
# Needs root, on Debian or Ubuntu. The folder is `debian` in $KEEL_TOOLS, by default ~/.cache/keel-tools.
set -euo pipefail
home=${KEEL_TOOLS:-$HOME/.cache/keel-tools}
root=$home/debian

# The mounts are made in a namespace of their own, so they end with the command.
inside() {
    unshare --mount bash -ec '
        root=$1; shift
        mount --rbind /dev "$root/dev"; mount --rbind /sys "$root/sys"; mount -t proc proc "$root/proc"
        for folder in "$PWD" "$@"; do
            [ "$folder" = -- ] && break
            mkdir -p "$root$folder"; mount --bind "$folder" "$root$folder"
        done
        while [ "$1" != -- ]; do shift; done; shift
        exec chroot "$root" env -C "$PWD" "$@"' bash "$root" "$@"
}

bootstrap() {
    local scratch=$home/bootstrap
    mkdir -p "$scratch"
    (cd "$scratch" && apt-get -o APT::Sandbox::User=root download debootstrap debian-archive-keyring)
    for package in "$scratch"/*.deb; do dpkg -x "$package" "$scratch"; done
    DEBOOTSTRAP_DIR=$scratch/usr/share/debootstrap "$scratch/usr/sbin/debootstrap" --variant=minbase \
        --keyring="$scratch/usr/share/keyrings/debian-archive-keyring.gpg" trixie "$root"
    rm -r "$scratch"
    printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"  # so that no package starts a service
    chmod +x "$root/usr/sbin/policy-rc.d"
}

install() {
    [ -x "$root/usr/sbin/policy-rc.d" ] || bootstrap
    if ! dpkg-query --admindir="$root/var/lib/dpkg" --status "$@" &>/dev/null; then
        cd "$home"
        inside -- apt-get update -qq
        inside -- DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@"
    fi
}

case ${1:-} in
install) install "${@:2}" >&2; echo "$root" ;;
run) inside "${@:2}" ;;
*) sed -n '2,7s/^# \?//p' "$0" >&2 && exit 2 ;;
esac
