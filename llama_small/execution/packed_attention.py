"""Attention over packed examples in one call a layer. On a GPU, a call for each costs more than its work."""

import numpy as np
import torch
from torch import Tensor

from llama_small.config.architecture import Architecture
from llama_small.execution.hardware import Hardware
from llama_small.model import attention
from llama_small.model.attention import PackedAttention, Packing
from llama_small.model.probes import agree, has_plain_attention

# Past this multiple of the real tokens, padding costs too much memory.
MOST_PADDED = 3
LONGEST_PROBE = 4096
WIDEST_FLASH_HEAD = 128  # that every GPU with the kernel can also train


def packed_attention(architecture: Architecture, hardware: Hardware) -> PackedAttention:
    """The fastest form that works on this device and computes what `attention.py`, as written, does."""
    if hardware.device.type == "cpu":
        return PackedAttention()
    forms: list[PackedAttention] = [PaddedAttention(architecture, hardware)]
    suits_flash = hardware.dtype != torch.float32 and architecture.head_dim <= WIDEST_FLASH_HEAD
    if suits_flash and has_plain_attention(architecture.context):
        forms.insert(0, VariableLengthAttention(architecture, hardware))
    return next((form for form in forms if _is_faithful(form, architecture, hardware)), PackedAttention())


class _InOneCall(PackedAttention):
    def __init__(self, architecture: Architecture, hardware: Hardware) -> None:
        self._head_dim = architecture.head_dim
        self._seq_len = architecture.seq_len
        self._hardware = hardware

    def _takes(self, *parts: Tensor) -> bool:
        """A variant may attend with other shapes than those that were tried."""
        return all(len(part) == 1 and part.size(3) == self._head_dim for part in parts)


class VariableLengthAttention(_InOneCall):
    """Flash attention's kernel for sequences that lie end to end."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # A prototype, which a release may move.

        if not self._takes(q, k, v):
            return super().attend(q, k, v)
        q, k, v = (
            part.squeeze(0).transpose(0, 1).to(self._hardware.dtype).contiguous() for part in (q, k, v)
        )
        if (group := q.size(1) // k.size(1)) > 1:  # torch 2.11 doesn't offer grouped queries here.
            k = k.repeat_interleave(group, dim=1)
            v = v.repeat_interleave(group, dim=1)
        bounds = self.packing.bounds
        # An upper limit will do, and a CUDA graph needs one that holds for later examples too.
        longest = max(min(len(q), self._seq_len), *self.packing.lengths)
        attended = varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=(-1, 0))
        assert isinstance(attended, Tensor)
        return attended.transpose(0, 1)[None]


class PaddedAttention(_InOneCall):
    """The examples as a batch of equal sequences. Causal attention never looks at the padding."""

    def expect(self, packing: Packing) -> None:
        super().expect(packing)
        sizes = np.array(packing.lengths)[:, None]
        positions = np.arange(max(packing.lengths))
        tokens = sizes.cumsum(0) - sizes + np.minimum(positions, sizes - 1)
        self._tokens = self._hardware.to_device(tokens.ravel())
        self._real_places = self._hardware.to_device(np.flatnonzero(positions < sizes))

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self._takes(q, k, v) or len(self._tokens) > MOST_PADDED * q.size(2):
            return super().attend(q, k, v)
        attended = attention.attend_causally(self._padded(q), self._padded(k), self._padded(v))
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, self._real_places).transpose(0, 1)[None]

    def _padded(self, part: Tensor) -> Tensor:
        by_token = part.squeeze(0).transpose(0, 1).index_select(0, self._tokens)
        return by_token.unflatten(0, (len(self.packing.lengths), -1)).transpose(1, 2)


@torch.no_grad()
def _is_faithful(form: PackedAttention, architecture: Architecture, hardware: Hardware) -> bool:
    lengths = (min(architecture.seq_len, LONGEST_PROBE), 5)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(1, heads, sum(lengths), architecture.head_dim, generator=generator)
        for heads in (architecture.heads, architecture.kv_heads, architecture.kv_heads)
    )
    q[:, :, ::2] *= 8  # Sharp attention shows a cap on the scores, and flat attention a window.
    inputs = [part.to(hardware.device, hardware.dtype) for part in (q, k, v)]
    plain = PackedAttention()
    packing = Packing.of(lengths, hardware.to_device)
    plain.expect(packing)
    form.expect(packing)
    try:
        return agree(form.attend(*inputs).float(), plain.attend(*inputs).float(), tolerance=0.03)
    except (ImportError, RuntimeError, TypeError):  # This torch or this GPU lacks the kernel.
        return False
