#!/usr/bin/env bash
# Installs the outside programs that some tests need, where they are missing. Starts no service.
set -euo pipefail
cd "$(dirname "$0")/.."

packages=()
compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || packages+=(postgresql)
command -v promtool >/dev/null || packages+=(prometheus)
command -v systemd-analyze >/dev/null || packages+=(systemd)
command -v g++ >/dev/null || packages+=(g++)
command -v shellcheck >/dev/null || packages+=(shellcheck)
command -v curl >/dev/null || packages+=(curl)
command -v setfacl >/dev/null || packages+=(acl)
command -v chromium >/dev/null && command -v chromedriver >/dev/null || packages+=(chromium chromium-driver)
[[ -d /usr/share/fonts/truetype/dejavu ]] || packages+=(fonts-dejavu-core)
command -v prometheus-alertmanager >/dev/null || packages+=(prometheus-alertmanager)
compgen -G '/usr/lib/*/faketime/libfaketimeMT.so.1' >/dev/null || packages+=(libfaketime)

if ((${#packages[@]})); then
    # Debian starts what it installs, unless this hook says no.
    policy=/usr/sbin/policy-rc.d
    if [[ ! -e $policy ]]; then
        trap 'rm -f "$policy"' EXIT
        printf '#!/bin/sh\nexit 101\n' >"$policy"
        chmod +x "$policy"
    fi
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -qq --yes --no-install-recommends "${packages[@]}"
fi

# PROGRAM:PACKAGE, from conda-forge.
programs=() packages=()
for pair in grpcurl:grpcurl helm:kubernetes-helm docker-compose:docker-compose; do
    if ! command -v "${pair%:*}" >/dev/null && [[ ! -x .tools/bin/${pair%:*} ]]; then
        programs+=("${pair%:*}") packages+=("${pair#*:}")
    fi
done

if ((${#programs[@]})); then
    if ! command -v micromamba >/dev/null; then
        echo "missing: ${programs[*]}; put them on PATH, or install micromamba to fetch them" >&2
        exit 1
    fi
    [[ -d .tools/conda/conda-meta ]] && action=install || action=create
    micromamba "$action" --quiet --yes --prefix "$PWD/.tools/conda" --override-channels \
        --channel conda-forge "${packages[@]}"
    mkdir -p .tools/bin
    for name in "${programs[@]}"; do
        ln -sf "../conda/bin/$name" ".tools/bin/$name"
    done
fi

# The oldest torch and Python that the checks support.
scripts/install_conda_torch.sh 2.4.1
scripts/install_real_programs.sh llama.cpp
