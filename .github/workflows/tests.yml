name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: ubuntu-latest
          - os: macos-latest
          # These need torchrun, bash or POSIX signals.
          - os: windows-latest
            left-out: --ignore tests/parallel --ignore tests/commands/test_scripts.py --ignore tests/run/test_kills.py
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - run: git config --global core.autocrlf false # The stored runs are checked by their bytes.
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Install torch without CUDA
        if: runner.os == 'Linux'
        run: python -m pip install --constraint constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
      - name: Install
        run: python -m pip install --constraint constraints.txt --editable ".[dev]"
      - name: Train as a new user would
        run: llama-small train --max-documents 20 --max-steps 3 --val-bytes 4KiB --out runs/first
      - name: Generate
        run: llama-small generate runs/first --max-new-tokens 5
      - name: Compare
        run: llama-small ablate --max-documents 20 --max-steps 3 --val-bytes 4KiB --lr 0.001 0.003 --seeds 2
      - name: Test
        run: python -m pytest ${{ matrix.left-out }}
