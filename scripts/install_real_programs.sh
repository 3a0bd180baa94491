#!/usr/bin/env bash
# Installs into .tools what the tests, `make llm`, `servers`, `models` or `grafana` run against.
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

# conda FOLDER PACKAGE. Each has its own, since Ollama crashes on llama.cpp's libggml.
conda() {
    install "$1" micromamba create --quiet --yes --override-channels --channel conda-forge "$2"
}

case ${1-} in
llama.cpp)
    conda llama.cpp-9222 'llama.cpp=9222=cpu*'
    ;;
servers)
    scripts/install_real_programs.sh llama.cpp
    conda ollama 'ollama=0.24.0=cpu*'
    ;;
llm)
    scripts/install_real_programs.sh servers
    for build in 7327 8224; do conda "llama.cpp-$build" "llama.cpp=$build=cpu*"; done
    for version in 26.1.6 26.2.3; do conda "mesa-$version" "mesa-lavapipe=$version"; done
    ;;
models)
    # Beside .venv's torch, which it must not replace.
    [[ -e .tools/hub/.installed ]] ||
        .venv/bin/python -m pip install --quiet --target .tools/hub/site-packages 'transformers>=5,<6'
    touch .tools/hub/.installed
    ;;
grafana)
    install grafana npm install --no-audit --no-fund --ignore-scripts \
        @grafana/data@12.1.0 react@18 react-dom@18 jsdom@24
    ;;
*)
    echo "usage: $0 llama.cpp|servers|llm|models|grafana" >&2
    exit 2
    ;;
esac
