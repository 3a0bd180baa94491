#!/usr/bin/env bash
# Builds what `make system-test` boots, in the folder given, and installs nothing on this machine.
#
#   base/    a small Debian, which is also the image that containers start from
#   host/    the same with systemd, Docker, Podman and Slurm
#
# Needs root and apt. It takes some minutes and 2 GB.
set -euo pipefail
# Whatever is mounted or started on the way ends with this script.
[[ $$ == 1 ]] || exec unshare --mount --pid --fork --kill-child --mount-proc bash "$0" "$@"
umask 022
mkdir -p "$1"
cd "$1"
rm -rf --one-file-system base host debootstrap ./*.deb

apt-get download -qq debootstrap
dpkg --extract debootstrap_*.deb debootstrap
DEBOOTSTRAP_DIR=$PWD/debootstrap/usr/share/debootstrap debootstrap/usr/sbin/debootstrap \
    --variant=minbase --include=python3-venv,python3-pip,ca-certificates,eatmydata trixie base
rm -rf debootstrap ./*.deb base/var/cache/apt/archives/*.deb

cp -a base host
cp /etc/resolv.conf /etc/hosts host/etc/
apt-config dump | grep -E '^Acquire::(https?::Proxy|Check-)' >host/etc/apt/apt.conf.d/outside || true
# Debian starts what it installs, unless this hook says no.
printf '#!/bin/sh\nexit 101\n' >host/usr/sbin/policy-rc.d
chmod +x host/usr/sbin/policy-rc.d
inside() { unshare --mount --pid --fork --mount-proc=host/proc chroot host "$@"; }
inside apt-get update -qq
DEBIAN_FRONTEND=noninteractive inside eatmydata apt-get install -qq --yes --no-install-recommends \
    systemd systemd-sysv systemd-container dbus sudo acl kmod procps iproute2 \
    podman crun uidmap docker.io docker-cli slurmd slurmctld slurm-client munge
inside apt-get clean
inside useradd --create-home alice
inside useradd --create-home bob
chmod 700 host/home/*

rm host/usr/sbin/policy-rc.d host/etc/apt/apt.conf.d/outside
# Each test starts what it needs.
find host/etc/systemd/system/*.wants -regextype egrep \
    -regex '.*/((slurm|munge|containerd|podman)[^/]*|docker.service|[^/]*\.timer)' -delete
