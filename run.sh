#!/usr/bin/env bash
# ./run.sh [FLAG...]        install into .venv, train, and print a sample; flags go to training
# ./run.sh test [ARG...]    install, and run the tests; arguments go to pytest
# ./run.sh test --all       also those that download models, or need llama.cpp on the PATH
# PYTHON picks the interpreter (3.15 or newer). CUDA=1 takes torch's CUDA build even if no GPU is in sight.
set -euo pipefail

root="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
venv="$root/.venv"
programs="$venv/bin"
if [[ "$OSTYPE" == msys* || "$OSTYPE" == cygwin* ]]; then # Git Bash, with Windows' own Python
    programs="$venv/Scripts"
    PYTHON="${PYTHON:-python}"
fi

pip_install() {
    (cd "$root" && "$programs/python" -m pip install --quiet "$@")
}

# On Linux, PyPI's torch brings several GB of CUDA libraries. A cluster's login node needs them for its jobs.
prefer_cpu_torch() {
    if [[ -n "${CUDA:-}" || "$(uname -s)" != Linux ]] || nvidia-smi -L &>/dev/null || command -v sbatch >/dev/null; then
        return
    fi
    local build
    build="$(grep '^torch==' "$root/constraints.txt")+cpu"
    if pip_install --no-deps "$build" 2>/dev/null ||
        pip_install --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu "$build"; then
        echo "Found no NVIDIA GPU, and took torch's CPU build. For CUDA's, delete $venv and set CUDA=1." >&2
    else
        echo "Found no CPU build of torch, so taking the larger default one." >&2
    fi
}

# Installs the package with the given extras, unless that was done for these very requirements.
install() {
    local stamp="$venv/installed$1" wanted
    wanted="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
    [[ -f "$stamp" && "$(cat "$stamp")" == "$wanted" ]] && return
    if [[ ! -x "$programs/pip" ]]; then
        "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 15))' || {
            echo "error: llama_small needs Python 3.15 or newer. Set PYTHON to one." >&2
            exit 2
        }
        "${PYTHON:-python3}" -m venv "$venv"
    fi
    echo "Installing into $venv" >&2
    # An environment that has the CUDA build keeps it.
    "$programs/python" -c 'import sys, torch; sys.exit(not torch.version.cuda)' 2>/dev/null || prefer_cpu_torch
    pip_install --constraint constraints.txt --editable ".$1"
    echo "$wanted" >"$stamp"
}

if [[ "${1:-}" == test ]]; then
    install "[dev]"
    cd "$root"
    exec "$programs/python" -m pytest "${@:2}"
fi
install ""
echo "To use llama-small and torchrun directly: source \"$programs/activate\"" >&2
exec "$programs/python" -m llama_small.train "$@"
