"""Whether torch can use this machine's GPU, and if not, why."""

import os
import re
import shutil
import subprocess
from functools import cache

import torch

from llama_small.console import say
from llama_small.parallel.world import launched_size

# Earlier releases let causal attention see later tokens there.
FIRST_TORCH_FOR_MPS = "2.13.0.dev0"


@cache
def best_device() -> str:
    """A GPU that works, or else the CPU, with a line about a GPU that goes unused."""
    kind = "cuda" if _has_nvidia_gpu() else "mps" if torch.backends.mps.is_available() else "cpu"
    if kind != "cpu" and (obstacle := gpu_obstacle(kind)):
        say(f"This machine's GPU is not used: {obstacle}.")
        return "cpu"
    return kind


def gpu_obstacle(kind: str) -> str | None:
    return _cuda_obstacle() if kind == "cuda" else _mps_obstacle()


def _has_nvidia_gpu() -> bool:
    if torch.cuda.is_available():
        return True
    program = shutil.which("nvidia-smi")
    return bool(program and subprocess.run([program, "-L"], capture_output=True).returncode == 0)


def _cuda_obstacle() -> str | None:
    release = f"torch {torch.__version__}"
    if not torch.backends.cuda.is_built():
        return f"{release} was built without CUDA. Install a CUDA build from pytorch.org"
    if not torch.cuda.is_available():
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return "CUDA_VISIBLE_DEVICES hides it"
        return (
            f"{release} finds no GPU with a driver for CUDA {torch.version.cuda}. "
            "Update the driver, or install a torch built for an older CUDA"
        )
    if not (torch.version.hip or _has_kernels(*torch.cuda.get_device_capability())):
        return (
            f"{release} has no kernels for the {torch.cuda.get_device_name()}. "
            "Install a build from pytorch.org that has; those for CUDA 12.6 cover older GPUs"
        )
    return None


def _has_kernels(major: int, minor: int) -> bool:
    """Machine code (sm) runs on later GPUs of its generation, and PTX (compute) on all later ones."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return any(
        (int(its_major), int(its_minor)) <= (major, minor) and (kind == "compute" or int(its_major) == major)
        for kind, its_major, its_minor in builds
    )


def _mps_obstacle() -> str | None:
    if not torch.backends.mps.is_available():
        return f"torch {torch.__version__} finds no such device here"
    if torch.__version__ < FIRST_TORCH_FOR_MPS:
        return f"torch {torch.__version__} computes attention wrongly on MPS. Upgrade to torch 2.13"
    if launched_size() > 1:
        return "MPS runs as one process. Drop --nproc-per-node"
    try:
        torch.ones(1, device="mps")
    except RuntimeError:
        return "MPS can't allocate memory here, as happens in a virtual machine"
    return None
