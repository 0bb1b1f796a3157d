"""Whether a faster form computes what the model and the loss, as they are now written, compute."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from llama_small.config.architecture import Architecture
from llama_small.model import attention
from llama_small.model.attention import PackedAttention, Packing
from llama_small.model.building import fill, seeded, unset_shapes, weights_of
from llama_small.model.llama import Llama
from llama_small.model.loss import TokenLoss

# Deep and long enough to show an edit to every fourth layer, or a window of a few hundred tokens.
MINIATURE: dict[str, Any] = {
    "vocab_size": 5,
    "dim": 8,
    "layers": 4,
    "heads": 2,
    "kv_heads": 1,
    "head_size": None,
    "hidden_dim": 12,
    "seq_len": 520,
    "rope_theta": 16.0,
    "rope_scaling": None,
    "norm_eps": 0.1,
}
# For untied and for tied embeddings: its weights, and its last logits in transformers, which a test checks.
MINIATURE_WEIGHTS = {False: 2072, True: 2032}
MINIATURE_LOGITS = {
    False: [2.721466, -0.878988, 1.574659, 2.463374, -3.42318],
    True: [-2.078316, -2.520031, -1.551638, -2.928198, 2.87324],
}
LONGEST_ATTENTION_PROBE = 4096
PROBE_TOKENS = 160


def miniature(architecture: Architecture) -> tuple[Llama, Tensor]:
    """A tiny model whose weights come from a formula, and tokens for it."""
    with seeded(0):
        model = Llama(dataclasses.replace(architecture, **MINIATURE))
    for number, (name, shape) in enumerate(sorted(unset_shapes(model).items())):
        entries = torch.arange(shape.numel(), dtype=torch.float64)
        fill(model, {name: (entries.square() + number).sin().float().view(shape)})
    return model.eval(), probe_tokens(model, MINIATURE["seq_len"])


@torch.no_grad()
def is_plain_llama(architecture: Architecture) -> bool:
    """False once `llama.py` or `attention.py` has been edited to compute something else."""
    try:
        model, tokens = miniature(architecture)
        logits = model.logits(model(tokens))[0, -1]
    except Exception:  # The plain model takes any shape. An edited one fails where it is used.
        return False
    is_tied = architecture.tie_embeddings
    return (
        sum(weight.numel() for weight in weights_of(model).values()) == MINIATURE_WEIGHTS[is_tied]
        and agree(logits, torch.tensor(MINIATURE_LOGITS[is_tied]), tolerance=2e-5)
        and has_plain_attention(architecture.context)
    )


@torch.no_grad()
def has_plain_attention(context: int) -> bool:
    """Whether the last position of a whole context attends by the formula, as it doesn't through a window."""
    with seeded(0):
        q, k, v = 2 * torch.randn(3, 1, 1, min(context, LONGEST_ATTENTION_PROBE), 4)
    k[..., 0, :] = k[0, 0, (k @ q[..., -1:, :].mT).argmax()]  # The first position then matters to the last.
    formula = (q[..., -1:, :] @ k.mT / 2).softmax(-1) @ v
    with torch.autocast("cpu", enabled=False):
        return agree(attention.attend_causally(q, k, v)[..., -1:, :], formula, tolerance=2e-5)


def has_linear_head(model: Llama) -> bool:
    """Whether the logits are one product with the weight of `model.head_layer`, and nothing more."""
    head = getattr(model.head_layer, "weight", None)
    if head is None:
        return False
    hidden = head.new_ones(1, model.architecture.dim)
    with torch.autocast(head.device.type, enabled=head.dtype != torch.float32):
        return _is_same_computation(
            lambda: model.logits(hidden), lambda: F.linear(hidden, model.head_layer.weight)
        )


def is_cross_entropy(loss: TokenLoss, vocab_size: int) -> bool:
    logits = torch.linspace(0, 1, 2 * vocab_size).view(2, -1)
    targets = torch.arange(2)
    return _is_same_computation(
        lambda: loss(logits, targets), lambda: F.cross_entropy(logits, targets, reduction="none")
    )


def keeps_examples_apart(model: Llama) -> bool:
    """False if tokens reach each other by another way than `attend`, as through a convolution."""
    forward = _with_other_weights(model)
    tokens = probe_tokens(model)
    half = tokens.size(1) // 2
    packed = PackedAttention()
    packed.expect(Packing.of([half, tokens.size(1) - half]))
    try:
        together = forward(tokens, packed.packing.positions, [packed.attend] * len(model.layers))
    except TypeError:  # A variant's own forward takes only tokens.
        return False
    return agree(together[:, half:], forward(tokens[:, half:]))


def is_causal(model: Llama) -> bool:
    forward = _with_other_weights(model)
    tokens = probe_tokens(model)
    half = tokens.size(1) // 2
    changed = torch.cat([tokens[:, :half], (tokens[:, half:] + 1) % model.architecture.vocab_size], dim=1)
    return agree(forward(tokens)[:, :half], forward(changed)[:, :half])


def probe_tokens(model: Llama, most: int = PROBE_TOKENS) -> Tensor:
    positions = torch.arange(min(most, model.architecture.context), device=model.frequencies.device)
    return (positions * (positions + 1) // 2 + positions // 7)[None] % model.architecture.vocab_size


def agree(first: Tensor, second: Tensor, tolerance: float = 1e-3) -> bool:
    """Up to fp32's rounding."""
    return bool(((first - second).norm(dim=-1) <= tolerance * second.norm(dim=-1)).all())


def _with_other_weights(model: Llama) -> Callable[..., Tensor]:
    """The model in fp32, with noise in place of zeros: a path that starts closed opens in training."""
    weights = {name: weight.detach().float() for name, weight in model.named_parameters()}
    with seeded(0):
        weights |= {
            name: 0.1 * torch.randn_like(weight) for name, weight in weights.items() if not weight.any()
        }

    @torch.no_grad()
    def forward(*inputs: Any) -> Tensor:
        was_training = model.training
        hidden = functional_call(model.eval(), weights, inputs)
        model.train(was_training)
        return hidden

    return forward


@torch.no_grad()
def _is_same_computation(first: Callable[[], Tensor], second: Callable[[], Tensor]) -> bool:
    """By their calls as well as their values: a small added term, or a high cap, hides in any tolerance."""
    with _Calls() as first_calls:
        first_value = first()
    with _Calls() as second_calls:
        second_value = second()
    return first_calls.made == second_calls.made and torch.equal(first_value, second_value)


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[tuple[object, list[str]]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        given = [
            str(value)
            for value in (*args, *options.values())
            if value is not None and not torch.is_tensor(value)
        ]
        tensors = [str(value.shape) for value in (*args, *options.values()) if torch.is_tensor(value)]
        self.made.append((function, given + tensors))
        return function(*args, **options)
