#!/usr/bin/env bash
# Installs the package, then runs the tests. Arguments go to pytest.
source "$(dirname "$0")/setup.sh" test
exec python -m pytest --numprocesses auto --maxprocesses 8 "$@"
