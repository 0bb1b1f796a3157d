"""Products with a fixed weight. With a few rows, they cost what it takes to read the weight."""

from collections.abc import Callable
from functools import cache, cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from llama_small.execution.hardware import is_intel_cpu

Product = Callable[[Tensor], Tensor]

# From this width on, torch's own kernel streams a bf16 weight past one row faster than oneDNN's does.
SHORTEST_STREAMED_ROW = 512


def product_with(weight: Tensor, may_round: bool) -> Product:
    """`may_round` lets an fp32 weight be kept in fp16, which halves the reading. Sums stay in fp32."""
    if not weight.is_cpu:
        return partial(_plain, weight)
    is_x86_fp32 = _is_x86_fp32(weight)
    if is_x86_fp32 and may_round and _fits_fp16(weight) and _works(_halved, weight.dtype):
        return _halved(weight)
    if (is_x86_fp32 or weight.dtype == torch.bfloat16) and _works(_Packed, weight.dtype):
        return _Packed(weight)
    return partial(_plain, weight)


def product_of_many_rows(weight: Tensor) -> Product:
    """In fp32, oneDNN is over twice as fast as torch's default on AMD's processors with AVX-512.

    On other processors it was no faster.
    """
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if has_avx512 and not is_intel_cpu() and _is_x86_fp32(weight) and _works(_through_onednn, weight.dtype):
        return _through_onednn(weight)
    return partial(_plain, weight)


def _is_x86_fp32(weight: Tensor) -> bool:
    is_x86 = weight.is_cpu and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and weight.dtype == torch.float32


@cache
def _works(route: Callable[[Tensor], Product], dtype: torch.dtype) -> bool:
    """The faster routes call private kernels, which a CPU or a release of torch may lack."""
    weight = torch.arange(12, dtype=dtype).view(3, 4)
    x = torch.ones(2, 4)
    try:
        return torch.equal(route(weight)(x), _plain(weight, x))
    except (AttributeError, RuntimeError, TypeError):
        return False


def _plain(weight: Tensor, x: Tensor) -> Tensor:
    return F.linear(x.to(weight.dtype), weight)


def _through_onednn(weight: Tensor) -> Product:
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")


def _fits_fp16(weight: Tensor) -> bool:
    return float(max(weight.max(), -weight.min())) <= torch.finfo(torch.float16).max


def _halved(weight: Tensor) -> Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, None)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16.default(x, packed)


class _Packed:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight
        self._of_many_rows = product_of_many_rows(weight)
        self._streams = weight.dtype == torch.bfloat16 and weight.size(1) >= SHORTEST_STREAMED_ROW

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self._weight.dtype)
        if x.shape[1:-1].numel() > 1:  # A prompt's pass is bound by arithmetic.
            return self._of_many_rows(x)
        if len(x) > 1 or not self._streams:
            return self._packed(x)
        was_enabled = torch.backends.mkldnn.enabled
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        try:
            return F.linear(x, self._weight)
        finally:
            torch.backends.mkldnn.enabled = was_enabled

    @cached_property
    def _packed(self) -> Product:
        """With the weight in the kernel's own order, which it would otherwise make at every call."""
        return _through_onednn(torch.ops.mkldnn._reorder_linear_weight(self._weight, 32))
