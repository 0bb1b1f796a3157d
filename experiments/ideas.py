"""Four ideas to try, and to copy from. docs/hacking.md explains them, and ideas.sh gives a verdict."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from llama_small.model.llama import Llama


class HeadNorm(nn.RMSNorm):
    """RMSNorm over each head's channels."""

    def forward(self, x: Tensor) -> Tensor:
        heads = x.unflatten(-1, (-1, *self.normalized_shape))
        return super().forward(heads.float()).flatten(-2).to(x.dtype)


def qk_norm(model: Llama) -> None:
    """--variant: normalize queries and keys, which bounds the attention logits (Henry et al., 2020)."""
    for layer in model.layers:
        attention = layer.self_attn
        attention.q_proj = nn.Sequential(attention.q_proj, HeadNorm(attention.head_dim, eps=1e-6))
        attention.k_proj = nn.Sequential(attention.k_proj, HeadNorm(attention.head_dim, eps=1e-6))


class SquaredRelu(nn.Module):
    def __init__(self, dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(dim, hidden_dim, bias=False)
        self.down_proj = nn.Linear(hidden_dim, dim, bias=False)
        nn.init.zeros_(self.down_proj.weight)  # As the default recipe starts its own MLP.

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.relu(self.up_proj(x)).square())


def squared_relu(model: Llama) -> None:
    """--variant: the MLP of Primer (So et al., 2021), with as many weights as SwiGLU has."""
    shape = model.architecture
    for layer in model.layers:
        layer.mlp = SquaredRelu(shape.dim, shape.hidden_dim * 3 // 2)


class Lion(torch.optim.Optimizer):
    """--optimizer: step by the sign of the momentum (Chen et al., 2023)."""

    def __init__(self, parameters: Iterable[nn.Parameter], lr: float) -> None:
        # --lr is on AdamW's scale, and a sign makes larger steps than AdamW does.
        super().__init__(parameters, {"lr": lr / 3})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
                parameter.sub_(momentum.lerp(parameter.grad, 0.1).sign(), alpha=group["lr"])
                momentum.lerp_(parameter.grad, 0.01)


def z_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """--loss: also keep the softmax's total near 1, as PaLM does (Chowdhery et al., 2022)."""
    return F.cross_entropy(logits, targets, reduction="none") + 1e-4 * logits.logsumexp(-1).square()


def one_minus_sqrt(progress: float) -> float:
    """--scheduler: fall quickly at first, and slowly at the end."""
    return 1 - progress**0.5
