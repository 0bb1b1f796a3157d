#!/usr/bin/env bash
# The CUDA tests and the GPU throughput benchmark, in the active environment (pip install ".[dev]").
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "error: torch finds no GPU.")'
python -m pytest tests/execution/test_cuda.py --numprocesses=4
python experiments/benchmarks --suite throughput --workload reference base "$@"
