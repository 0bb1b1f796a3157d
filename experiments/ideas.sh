#!/usr/bin/env bash
# A verdict on the four ideas of ideas.py, on the built-in corpus. Flags go to `llama-small ablate`, and
# replace those below.
set -euo pipefail
here="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
PATH="$here/../.venv/bin:$PATH"
ideas="$here/ideas.py"
size=(--dim 64 --heads 2 --layers 2 --vocab-size 1024 --max-tokens 400k --val-bytes 64KiB)

# A small grid for each question. One grid of all combinations would be over twice the size.
llama-small ablate --variant none "$ideas:qk_norm" "$ideas:squared_relu" "${size[@]}" --out runs/variants "$@"
llama-small ablate --optimizer muon adamw "$ideas:Lion" "${size[@]}" --out runs/optimizers "$@"
llama-small ablate --loss exact "$ideas:z_loss" "${size[@]}" --out runs/losses "$@"
