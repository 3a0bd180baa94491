#!/usr/bin/env bash
# Unpacks Debian's node_exporter into .tools, for `make bench`. It needs no root and starts nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

name=prometheus-node-exporter
if command -v $name >/dev/null || [[ -x .tools/bin/$name ]]; then
    exit 0
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
if ! (cd "$scratch" && apt-get download -qq $name && dpkg -x ./*.deb .); then
    echo "cannot fetch $name: run apt-get update, or put it on PATH" >&2
    exit 1
fi
install -D "$scratch/usr/bin/$name" .tools/bin/$name
