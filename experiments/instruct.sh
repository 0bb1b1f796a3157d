#!/usr/bin/env bash
# LoRA on a file of instructions or chats, then a few answers. Further flags go to fine-tuning:
#     experiments/instruct.sh FILE [FLAG...]
set -euo pipefail
PATH="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.venv/bin:$PATH"
data="${1:?give a file of instructions, such as databricks-dolly-15k.jsonl}"
out="${OUT:-runs/instruct}"

llama-small finetune --model "${MODEL:-HuggingFaceTB/SmolLM2-135M}" --data "$data" --lora --out "$out" "${@:2}"

llama-small generate "$out" --temperature 0 --repetition-penalty 1.1 \
    --prompt "Name three rivers." "Why is the sky blue?" "What should I pack for a day's hike?"
