#!/usr/bin/env bash
# Installs the package, then checks and times a few layers.
source "$(dirname "$0")/setup.sh" flax
exec python -m jax_cudnn_conv "$@"
