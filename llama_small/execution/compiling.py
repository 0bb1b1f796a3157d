"""Whether `torch.compile` pays, whether it can work here, and its failures as one line."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from llama_small.config.fields import seconds_in
from llama_small.config.plan import Plan
from llama_small.errors import UserError
from llama_small.process import importing

# Compiling spares trips through memory, so its gain goes by tokens x layers x width. On a CPU, this much
# repays loading code that is compiled already. A GPU's figure is an estimate, for half a minute's wait.
CPU_ACTIVATIONS_TO_REPAY = 3e8
GPU_ACTIVATIONS_TO_REPAY = 1e11
# --time picks a shape that has likely never been compiled here, and this long a run repays the wait.
SECONDS_TO_REPAY = 120


class CompileError(UserError):
    exit_code = 1


def is_worth_compiling(plan: Plan | None, device: torch.device, time: str | None = None) -> bool:
    """By the whole run, not by what is left of it: compiled code rounds differently."""
    if time:  # The plan follows from the speed, and so from this choice.
        return seconds_in(time) >= SECONDS_TO_REPAY
    if not plan:
        return False
    activations = plan.tokens * plan.architecture.layers * plan.architecture.dim
    return activations >= (CPU_ACTIVATIONS_TO_REPAY if device.type == "cpu" else GPU_ACTIVATIONS_TO_REPAY)


def prepare_compiler(device: torch.device, dtype: torch.dtype) -> str | None:
    """Returns the reason why it can't be used, if there is one."""
    if obstacle := _obstacle(device, dtype):
        return obstacle
    if "torch._inductor.compile_fx" not in sys.modules:
        with importing(), suppress(ImportError):  # The first call would import it, more slowly.
            importlib.import_module("torch._inductor.compile_fx")
    try:
        # A grid trains many shapes in one process. Past its limit, torch would run the rest eagerly.
        torch.compiler.config.recompile_limit = 4096
        torch.compiler.config.accumulated_recompile_limit = 4096
        # By default, code compiled for a block without hooks is reused for one with a variant's hooks.
        torch._dynamo.config.skip_nnmodule_hook_guards = False
    except AttributeError:
        return f"torch {torch.__version__} lacks a setting that keeps compiled code right"
    return None


@contextmanager
def compile_failures_named() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # torch has no public name for this class.
        if not any(kind.__name__ == "BackendCompilerFailed" for kind in type(error).__mro__):
            raise
        cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", "torch's compile cache")
        cause = getattr(error, "inner_exception", error)
        first_line = f"{type(cause).__name__}: {cause}".splitlines()[0]
        raise CompileError(
            f"torch.compile failed ({first_line}). Pass --no-compile. If an earlier "
            f"run was killed while compiling, deleting {cache} cures it."
        ) from error


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type == "mps":
        return "its MPS back end is a prototype"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers are not installed"
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        if not importlib.util.find_spec("triton") or generation < 7:
            return "Triton is missing or doesn't support this GPU"
        if dtype == torch.bfloat16 and generation < 8:
            return "this GPU only emulates bf16. Drop --precision"
        if platform.system() == "Windows":  # Triton brings its own compiler there.
            return None
    compiler = os.environ.get("CXX") or {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    # macOS has a clang++ that only offers to install the real one.
    if not shutil.which(compiler) or (
        os.name == "posix" and subprocess.run([compiler, "--version"], capture_output=True).returncode
    ):
        return f"no working C++ compiler ({compiler}) was found"
    if device.type == "cpu" and " " in torch.__file__:
        return "it can't link its code when torch's path has a space in it"
    return None
