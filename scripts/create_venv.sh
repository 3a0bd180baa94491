#!/bin/sh
# create_venv.sh DIRECTORY [PYTHON]: a virtual environment with pip, from a Python 3.11 or newer.
set -eu
directory=$1

for python in "${2:-python3}" python3 python3.14 python3.13 python3.12 python3.11 python ""; do
    if [ -z "$python" ]; then
        echo "apufleet needs Python 3.11 or newer; python3 here is: $(python3 -V 2>&1)" >&2
        echo "Install a newer one, and put it on PATH." >&2
        exit 1
    fi
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
done

echo "Creating $directory with $("$python" -V)"
if "$python" -c 'import ensurepip' 2>/dev/null; then
    "$python" -m venv "$directory"
elif "$python" -m pip --version >/dev/null 2>&1; then
    # Debian and Ubuntu package ensurepip separately.
    "$python" -m venv --without-pip "$directory"
    "$python" -m pip --python "$directory/bin/python" install --quiet pip
else
    echo "$python has no pip. On Debian or Ubuntu: sudo apt install python3-venv" >&2
    exit 1
fi
