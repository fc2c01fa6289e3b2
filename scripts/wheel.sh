#!/usr/bin/env bash
# Builds the source distribution, and from it a manylinux_2_28 wheel, both into dist/.
# Needs micromamba, which fetches Python and a compiler with an old enough C library.
#
#   $1  3.12 (the default) for the wheel that serves Python 3.12 and later, or 3.11 for its own
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
micromamba create --quiet --yes --prefix "$scratch/tools" --channel conda-forge \
  "python=${1:-3.12}" pip gxx_impl_linux-64=14 sysroot_linux-64=2.28
export PATH=$scratch/tools/bin:$PATH
python -m pip install --quiet build auditwheel patchelf wheel

export CXX=x86_64-conda-linux-gnu-g++
# Those systems' own C++ library is too old. Ours is hidden, so that it cannot mix with XLA's.
export LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
python -m build --outdir "$scratch/built"

# That compiler has the module search its own folder, which on another machine anyone could make.
wheel unpack --dest "$scratch/unpacked" "$scratch"/built/*.whl
patchelf --remove-rpath "$scratch"/unpacked/*/jax_cudnn_conv/_native*.so
wheel pack --dest-dir "$scratch/built" "$scratch"/unpacked/*

auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist "$scratch"/built/*.whl
cp "$scratch"/built/*.tar.gz dist
