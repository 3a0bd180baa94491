#!/usr/bin/env bash
# Installs into .tools what `make servers` or `make grafana` tests against.
set -euo pipefail
cd "$(dirname "$0")/.."

# install FOLDER PROGRAM ARGUMENT...
install() {
    local prefix=$PWD/.tools/$1
    [[ -e $prefix/.installed ]] && return
    if ! command -v "$2" >/dev/null; then
        echo "install $2 to fetch $1" >&2
        exit 1
    fi
    "${@:2}" --prefix "$prefix"
    touch "$prefix/.installed"
}

case ${1-} in
servers)
    conda=(micromamba create --quiet --yes --override-channels --channel conda-forge)
    # Apart, since Ollama crashes on llama.cpp's libggml.
    install llama.cpp "${conda[@]}" 'llama.cpp=9222=cpu*'
    install ollama "${conda[@]}" 'ollama=0.24.0=cpu*'
    ;;
grafana)
    install grafana npm install --no-audit --no-fund --ignore-scripts \
        @grafana/data@12.1.0 react@18 react-dom@18 jsdom@24
    ;;
*)
    echo "usage: $0 servers|grafana" >&2
    exit 2
    ;;
esac
