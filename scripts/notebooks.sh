#!/usr/bin/env bash
# Installs the package, then runs the notebooks. With --save, they keep their new outputs.
source "$(dirname "$0")/setup.sh" notebooks
exec python scripts/run_notebooks.py "$@"
