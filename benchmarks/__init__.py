"""Benchmarks. docs/performance.md says how to run them and what they measure."""

import jax_cudnn_conv

# Each run tunes afresh, so that it owes nothing to the one before.
jax_cudnn_conv.set_options(cache_dir=None)
