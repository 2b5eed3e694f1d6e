# Builds the wheels and the source archive, and attaches them to a draft release for the tag.
# This workflow has not been run. `make wheel`, which it calls, has been run on x86-64 only.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make wheel
      - name: Try the wheel outside the checkout
        working-directory: ${{ runner.temp }}
        run: |
          python -m venv trial
          trial/bin/pip install "$GITHUB_WORKSPACE"/dist/*.whl
          trial/bin/swapstore doctor
      - if: matrix.runner == 'ubuntu-24.04'
        run: .venv-wheel/bin/python -m build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: dist/

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
