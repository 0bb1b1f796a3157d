#!/usr/bin/env bash
# Scheduler, warmup and epochs, with 3 seeds, on the built-in corpus. Flags go to `llama-small ablate`, and
# replace those below.
set -euo pipefail
PATH="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH"
length="--epochs 1 3"
[[ " $* " =~ " --max-"(steps|tokens) ]] && length=""

exec llama-small ablate --scheduler cosine linear --warmup 0 10% $length \
    --max-documents 100 --dim 128 --heads 4 --layers 2 --val-bytes 64KiB --out runs/ablate "$@"
