#!/bin/sh
# Installs the project, with the tested versions of its libraries, into the `python` on PATH.
# Arguments go to pip in place of this folder, as in: ./install.sh --editable ".[dev]"
set -eu
cd "$(dirname "$0")"
python -m pip install --constraint constraints.txt "${@:-.}"

# DGL's last wheel is tagged for Python 3.12, so pip would pass it over. Its library loads through ctypes on later ones.
python -m pip install --quiet --no-deps --upgrade --only-binary :all: --python-version 3.12 \
    --target "$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" dgl==2.1.0
