#!/usr/bin/env bash
# LoRA on GSM8K, with the test accuracy before and after. Further flags go to fine-tuning:
#     experiments/gsm8k.sh FOLDER [FLAG...]
# FOLDER holds train.jsonl and test.jsonl, from github.com/openai/grade-school-math. QUESTIONS limits the test.
set -euo pipefail
PATH="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH"
data="${1:?give the folder with train.jsonl and test.jsonl}"
model="${MODEL:-HuggingFaceTB/SmolLM2-135M}"
out="${OUT:-runs/gsm8k}"

llama-small finetune --model "$model" --data "$data/train.jsonl" --lora --lora-targets all --out "$out" "${@:2}"

for scored in "$model" "$out"; do
    echo "$scored:"
    llama-small evaluate "$scored" --task gsm8k --data "$data/test.jsonl" ${QUESTIONS:+--max-documents "$QUESTIONS"}
done
