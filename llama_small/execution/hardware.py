"""What the execution flags come to on this machine, and the process-wide switches that speed needs."""

import ctypes
import platform
import re
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.plan import Plan
from llama_small.console import say
from llama_small.errors import UserError
from llama_small.execution.compiling import compile_failures_named, is_worth_compiling, prepare_compiler
from llama_small.execution.gpus import best_device, gpu_obstacle

# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Dense 16-bit FLOP/s, from NVIDIA's data sheets. The first name that matches counts.
GPU_PEAK_FLOPS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype  # of the matrix products
    compiles: bool
    may_round: bool  # unless fp32 was asked for
    may_replay: bool = False  # CUDA graphs

    def compiled(self, function: Any, dynamic: bool = False) -> Any:
        if not self.compiles:
            return function
        return compile_failures_named()(torch.compile(function, dynamic=dynamic))

    def autocast(self) -> torch.autocast:
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, torch.bfloat16, enabled=False, cache_enabled=False)
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def to_device(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(array))
        # From pinned memory the copy is queued, so the host prepares batches ahead of the GPU.
        is_queued = self.device.type == "cuda"
        return (tensor.pin_memory() if is_queued else tensor).to(self.device, non_blocking=is_queued)

    def peak_flops(self) -> float:
        """The device's speed at matrix products: a data sheet's, or else a short measurement."""
        if self.device.type == "cuda" and self.dtype != torch.float32:
            name = torch.cuda.get_device_name(self.device)
            for model, flops in GPU_PEAK_FLOPS.items():
                if re.search(rf"\b{model}\b", name):
                    return flops
        if self.device.type != "cpu":
            return measure_flops(self, size=4096, repeats=4)
        # A CPU that has to emulate the precision would take many seconds over the usual size.
        is_emulated = self.dtype not in (torch.float32, _native_precision(self.device))
        return measure_flops(self, size=128 if is_emulated else 1024, repeats=4)

    def set_rounding(self) -> None:
        """Whether a GPU rounds fp32 products to TF32. torch keeps one choice for the whole process."""
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if self.may_round else "highest")

    def __str__(self) -> str:
        kind = self.device.type
        if kind == "cuda":
            kind = torch.cuda.get_device_name(self.device)
        elif kind == "cpu":
            threads = torch.get_num_threads()
            kind = "CPU, 1 thread" if threads == 1 else f"CPU, {threads} threads"
        precision = next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)
        return f"{kind}, {precision}, {'compiled' if self.compiles else 'eager'}"


def measure_flops(hardware: Hardware, size: int, repeats: int) -> float:
    matrix = torch.ones(size, size, dtype=hardware.dtype, device=hardware.device)
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)


def choose_device(requested: str) -> str:
    if requested == "auto":
        return best_device()
    if requested != "cpu" and (obstacle := gpu_obstacle(requested)):
        raise UserError(f"--device {requested}: {obstacle}.")
    return requested


def prepare_hardware(
    settings: ExecutionSettings, device: torch.device, plan: Plan | None = None, time: str | None = None
) -> Hardware:
    """Where the settings leave compiling open, it is done if the `plan` or its --time repays it."""
    dtype = _native_precision(device) if settings.precision == "auto" else PRECISIONS[settings.precision]
    may_round = settings.precision != "fp32"
    compiles = settings.compile
    if compiles is None:
        compiles = is_worth_compiling(plan, device, time)
    if compiles and (obstacle := prepare_compiler(device, dtype)):
        say(f"Running without torch.compile, which is slower: {obstacle}.")
        compiles = False

    if device.type == "cuda":
        # A partial sum could overflow where the whole doesn't.
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        # cuDNN builds a plan for each new length, which takes far longer than the attention.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Keep freed tensors' pages. Handing them back costs a page fault for each 4 KB of every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    may_replay = device.type == "cuda" and settings.compile is not False
    hardware = Hardware(device, dtype, compiles, may_round, may_replay)
    hardware.set_rounding()
    return hardware


def _native_precision(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.bfloat16
        has_tensor_cores = torch.cuda.get_device_capability(device)[0] >= 7
        return torch.float16 if has_tensor_cores else torch.float32
    if device.type == "cpu" and _is_faster_in_bf16():
        return torch.bfloat16
    return torch.float32


def is_intel_cpu() -> bool:
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _is_faster_in_bf16() -> bool:
    """Without AMX, Intel's bf16 instructions multiply at half the speed of its fp32 ones."""
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("amx_tile") or (cpu.get("avx512_bf16") and not is_intel_cpu()))
