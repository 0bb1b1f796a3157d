#!/usr/bin/env bash
# ./run.sh [FLAG...]        install into .venv, train, and print a sample; flags go to training
# ./run.sh test [ARG...]    install, and run the tests; arguments go to pytest
# ./run.sh test --all       also those that download models, or need llama.cpp on the PATH
# PYTHON picks the interpreter (3.11 or newer).
set -euo pipefail

root="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
venv="$root/.venv"

# Installs the package with the given extras, unless that was done for these very requirements.
install() {
    local stamp="$venv/installed$1" wanted
    wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
    [[ -f "$stamp" && "$(cat "$stamp")" == "$wanted" ]] && return
    if [[ ! -x "$venv/bin/pip" ]]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
            echo "error: llama_small needs Python 3.11 or newer. Set PYTHON to one." >&2
            exit 2
        }
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    echo "Installing into $venv" >&2
    (cd "$root" && "$venv/bin/python" -m pip install --quiet --constraint constraints.txt --editable ".$1")
    echo "$wanted" >"$stamp"
}

if [[ "${1:-}" == test ]]; then
    install "[dev]"
    cd "$root"
    exec "$venv/bin/python" -m pytest "${@:2}"
fi
install ""
echo "To use llama-small and torchrun directly: source \"$venv/bin/activate\"" >&2
exec "$venv/bin/python" -m llama_small.train "$@"
