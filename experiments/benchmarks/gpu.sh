#!/usr/bin/env bash
# The CUDA tests and every GPU measurement, in the active environment (pip install ".[dev]").
# It takes under ten minutes, and writes runs/gpu-results.json. See --help.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

if [[ " $* " != *" --rehearse "* && " $* " != *" --help "* ]]; then
    python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "error: torch finds no GPU.")'
fi
exec python experiments/benchmarks/gpu.py "$@"
