"""torch's attention with grouped queries, by the quickest route for the device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# In bf16, plain products are twice as fast as the library's CPU kernel. Their weights grow with the
# square of the length, so those of late positions are recomputed in the backward pass.
LONGEST_PLAIN = 2048
LONGEST_KEPT = 1024
QUERY_BLOCK = 128
FUTURE = torch.full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf, dtype=torch.bfloat16, device="cpu").triu(1)


def scaled_dot_product_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False, **options: Any
) -> Tensor:
    """Only a plain causal call takes a route of our own, so no option is ever lost."""
    is_plain = is_causal and attn_mask is None and not options and q.shape[2:] == k.shape[2:] == v.shape[2:]
    if is_plain and q.is_cpu and q.dtype == torch.bfloat16 and q.size(2) <= LONGEST_PLAIN:
        return _attend_in_blocks(q, k.flatten(0, 1).contiguous(), v.flatten(0, 1).contiguous())
    group = q.size(1) // k.size(1)
    # Of CUDA's kernels that never hold all the scores, only flash attention can group queries.
    if q.is_cuda and group > 1 and not (is_plain and q.dtype == torch.bfloat16):
        k = k.repeat_interleave(group, dim=1)
        v = v.repeat_interleave(group, dim=1)
    options["enable_gqa"] = q.size(1) > k.size(1)
    return F.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal, **options)


def _attend_in_blocks(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Blocks of queries skip most of the masked half. Keys and values have batch and heads flattened."""
    outputs = []
    end = 0
    for block in q.split(QUERY_BLOCK, dim=2):
        end += block.size(2)
        seen = block, keys[:, :end], values[:, :end]
        if end > LONGEST_KEPT and block.requires_grad:
            outputs.append(checkpoint(_attend_last, *seen, use_reentrant=False))
        else:
            outputs.append(_attend_last(*seen))
    return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]


def _attend_last(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The queries are the keys' last positions. Those that share a KV head go into one product."""
    count, head_dim = q.shape[2:]
    queries = q.reshape(len(keys), -1, head_dim)
    mask = F.pad(FUTURE[:count, :count], (keys.size(1) - count, 0)).repeat(queries.size(1) // count, 1)
    scores = torch.baddbmm(mask, queries, keys.mT, alpha=head_dim**-0.5)
    weights = _softmax(scores) if torch.compiler.is_compiling() else scores.softmax(-1)
    return (weights @ values).view(q.shape)


# The compiler's own softmax takes three times as long as the library's, so it is kept from looking inside.
@torch.library.custom_op("llama_small::softmax", mutates_args=())
def _softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1)


@torch.library.custom_op("llama_small::softmax_backward", mutates_args=())
def _softmax_backward(gradient: Tensor, weights: Tensor) -> Tensor:
    if kernel := getattr(torch, "_softmax_backward_data", None):
        return kernel(gradient, weights, -1, weights.dtype)
    products = gradient.float() * weights
    return (products - weights * products.sum(-1, keepdim=True)).to(weights.dtype)


def _keep_weights(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(output)


_softmax.register_fake(torch.empty_like)
_softmax_backward.register_fake(lambda gradient, weights: torch.empty_like(weights))
_softmax.register_autograd(
    lambda ctx, gradient: _softmax_backward(gradient, *ctx.saved_tensors), setup_context=_keep_weights
)
