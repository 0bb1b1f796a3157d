#!/usr/bin/env bash
# Teach a model the Game of 24, and test it on unseen puzzles before and after. Nothing is downloaded: a small
# model is first pretrained on the built-in corpus, unless MODEL names one. Flags go to fine-tuning.
set -euo pipefail
PATH="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH"
out="${OUT:-runs/game24}"

llama-small game24 --out "$out/puzzles"
tuning=()
if [[ -z "${MODEL:-}" ]]; then
    MODEL="$out/base"
    llama-small train --dim 128 --heads 4 --vocab-size 1024 --max-tokens 5e5 --out "$MODEL"
    tuning=(--lr 3e-3 --batch-size 32) # So small a model has everything to learn.
    [[ " $* " =~ " --max-"(steps|tokens) ]] || tuning+=(--epochs 6)
fi
llama-small finetune --model "$MODEL" --data "$out/puzzles" --out "$out/tuned" ${tuning[@]+"${tuning[@]}"} "$@"

for model in "$MODEL" "$out/tuned"; do
    echo "$model:"
    llama-small evaluate "$model" --task game24 --data "$out/puzzles/test.jsonl"
done
