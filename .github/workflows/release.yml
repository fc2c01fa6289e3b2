# A tag such as v0.3.0 publishes the wheels and the source distribution. The package index must
# list this workflow, with the environment "release", as a trusted publisher.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.12"] # The second wheel serves later versions too.
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag names this version
        run: grep -Fqx "__version__ = \"${GITHUB_REF_NAME#v}\"" jax_cudnn_conv/_version.py
      - name: Make the README's links work on the package index
        run: scripts/absolute_links.sh "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" "$GITHUB_REF_NAME" README.md
      - uses: mamba-org/setup-micromamba@v2
      - run: scripts/wheel.sh ${{ matrix.python }}
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Try the wheel, away from the sources
        working-directory: dist
        run: |
          python -m pip install --only-binary :all: ./*.whl
          python -m jax_cudnn_conv layer 2,9,9,8 3,3,8,16
          python -c 'import jax_cudnn_conv._native'
      - uses: actions/upload-artifact@v4
        with:
          name: python-${{ matrix.python }}
          path: dist/*.${{ matrix.python == '3.12' && '*' || 'whl' }} # One source distribution.

  publish:
    needs: build
    runs-on: ubuntu-latest
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
