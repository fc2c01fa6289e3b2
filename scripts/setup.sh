#!/usr/bin/env bash
# Installs this checkout, editable, into a virtual environment, with the extras named in $1.
# Adds JAX's CUDA packages if there is an NVIDIA driver. Source it to stay in the environment.
#
#   VENV    where the environment is, or is to be made (default: .venv)
#   PYTHON  the interpreter to make it with (default: python3)
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

venv=${VENV:-.venv}
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
source "$venv/bin/activate"

# Most of what is installed is never imported, so the rest is compiled on first use, and kept.
# Unlike pip's flag, the variable also reaches the environment that it builds in.
export PIP_COMPILE=0
unset PYTHONDONTWRITEBYTECODE

extras=${1:-flax}
extras+=$(scripts/cuda_extra.sh)

# Building takes minutes, so it is skipped while nothing that goes into it has changed.
state=$({ pwd; find ffi tests/native CMakeLists.txt pyproject.toml -type f | sort | xargs cat; } | cksum)
stamps=$VIRTUAL_ENV/.jax_cudnn_conv
is_installed() {
  for extra in ${extras//,/ }; do
    [ "$(cat "$stamps-$extra" 2>/dev/null)" = "$state" ] || return 1
  done
}
if ! is_installed; then
  echo "Installing jax_cudnn_conv[$extras] into $venv. The first time takes a few minutes."
  for stamp in "$stamps"-*; do [ "$(cat "$stamp" 2>/dev/null)" = "$state" ] || rm -f "$stamp"; done
  python -m pip install --quiet --editable ".[$extras]"
  for extra in ${extras//,/ }; do echo "$state" > "$stamps-$extra"; done
fi
