#!/usr/bin/env bash
# Installs conda-forge's CPU builds of these versions of torch, each into .tools/torch-VERSION.
set -euo pipefail
cd "$(dirname "$0")/.."

for version in "$@"; do
    prefix=$PWD/.tools/torch-$version
    [[ -e $prefix/.installed ]] && continue
    if ! command -v micromamba >/dev/null; then
        echo "install micromamba to fetch torch $version" >&2
        exit 1
    fi
    packages=("pytorch=$version=cpu*")
    # The oldest torch that the checks support goes with the oldest Python.
    [[ $version == 2.4.* ]] && packages+=(python=3.10)
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
        "${packages[@]}"
    touch "$prefix/.installed"
done
