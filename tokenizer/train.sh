#!/usr/bin/env bash
# Trains tokenizer/tokenizer.model. Flags go to `llama-small tokenizer`, such as --data and --vocab-size.
set -euo pipefail
here="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
PATH="$here/../.venv/bin:$PATH" exec llama-small tokenizer --out "$here/tokenizer.model" "$@"
