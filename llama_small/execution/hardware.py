"""What the execution flags come to on this machine, and the process-wide switches that speed needs."""

import ctypes
import importlib.util
import os
import platform
import shutil
import subprocess
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from llama_small.config.settings import ExecutionSettings
from llama_small.console import say
from llama_small.errors import UserError

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h
# Dense bf16 FLOP/s, from NVIDIA's data sheets. The first name that matches counts.
GPU_PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


class CompileError(UserError):
    exit_code = 1


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype
    compiles: bool
    may_round: bool  # unless fp32 was asked for

    def compiled(self, function: Any, dynamic: bool = False) -> Any:
        if not self.compiles:
            return function
        compiled = torch.compile(function, dynamic=dynamic)

        def call(*arguments: Any) -> Any:
            try:
                return compiled(*arguments)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                from torch._inductor.runtime.cache_dir_utils import cache_dir

                raise CompileError(
                    f"torch.compile failed ({str(error).splitlines()[0]}). Pass --no-compile. If an earlier "
                    f"run was killed while compiling, deleting {cache_dir()} cures it."
                ) from error

        return call

    def autocast(self) -> torch.autocast:
        enabled = self.dtype != torch.float32
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def to_device(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        # From pinned memory the copy is queued, so the host prepares batches ahead of the GPU.
        is_queued = self.device.type == "cuda"
        return (tensor.pin_memory() if is_queued else tensor).to(self.device, non_blocking=is_queued)

    def peak_flops(self) -> float:
        """The device's rate of matrix products: a data sheet's, or else a short measurement."""
        if self.device.type == "cuda" and self.dtype == torch.bfloat16:
            name = torch.cuda.get_device_name(self.device)
            for model, flops in GPU_PEAK_FLOPS.items():
                if model in name:
                    return flops
        return measure_flops(self, size=1024 if self.device.type == "cpu" else 4096, repeats=4)

    def __str__(self) -> str:
        kind = self.device.type
        if kind == "cuda":
            kind = torch.cuda.get_device_name(self.device)
        elif kind == "cpu":
            kind = f"CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return f"{kind}, {precision}, {'compiled' if self.compiles else 'eager'}"


def measure_flops(hardware: Hardware, size: int, repeats: int) -> float:
    matrix, seconds = torch.ones(size, size, dtype=hardware.dtype, device=hardware.device), []
    for _ in range(repeats):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def choose_device(requested: str) -> str:
    if requested == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.get_device_module(requested).is_available():
        raise UserError(f"--device {requested}: torch {torch.__version__} finds no such device here.")
    return requested


def prepare_hardware(settings: ExecutionSettings, device: torch.device) -> Hardware:
    use_bf16 = _has_bf16(device) if settings.precision == "auto" else settings.precision == "bf16"
    may_round = settings.precision != "fp32"
    obstacle = _compile_obstacle(device) if settings.compile else None
    if obstacle:
        say(f"Running without torch.compile, which is slower: {obstacle}.")
    if settings.compile and not obstacle:
        # A grid trains many shapes in one process. Past its limit, torch would run the rest eagerly.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
        # By default, code compiled for a block without hooks is reused for one with a variant's hooks.
        torch._dynamo.config.skip_nnmodule_hook_guards = False
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high" if may_round else "highest")
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Keep freed tensors' pages. Handing them back costs a page fault for each 4 KB of every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    dtype = torch.bfloat16 if use_bf16 else torch.float32
    return Hardware(device, dtype, settings.compile and not obstacle, may_round)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (
        torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    )


def _compile_obstacle(device: torch.device) -> str | None:
    if device.type == "mps":
        return "its MPS back end is a prototype"
    compiler = os.environ.get("CXX") or {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    # macOS has a clang++ that only offers to install the real one.
    if not shutil.which(compiler) or (
        os.name == "posix" and subprocess.run([compiler, "--version"], capture_output=True).returncode
    ):
        return f"no working C++ compiler ({compiler}) was found"
    if device.type == "cpu" and " " in torch.__file__:
        return "it can't link its code when torch's path has a space in it"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's C headers are not installed"
    if device.type == "cuda" and not (
        importlib.util.find_spec("triton") and torch.cuda.get_device_capability()[0] >= 7
    ):
        return "Triton is missing or doesn't support this GPU"
    return None
