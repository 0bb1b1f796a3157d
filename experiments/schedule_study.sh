#!/usr/bin/env bash
# The classic study of schedules, for your corpus and tokenizer. Flags go to `llama-small ablate`:
#     experiments/schedule_study.sh --data train/ --val-data val.jsonl --tokenizer tokenizer.model --dry-run
set -euo pipefail
PATH="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH"
length="--epochs 1 3 6 10"
[[ " $* " =~ " --max-"(steps|tokens) ]] && length=""

exec llama-small ablate --recipe llama --scheduler cosine linear --warmup 0 2000 $length \
    --max-documents 20000 --val-documents 10000 --val-bytes all --eval-every 500 --out runs/schedule-study "$@"
