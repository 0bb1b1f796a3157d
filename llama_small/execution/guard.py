"""Keeping non-finite gradients from the weights. It is decided on the device, so the host never waits."""

from collections.abc import Mapping

import torch
from torch import Tensor

from llama_small.execution.foreach import each
from llama_small.execution.hardware import Hardware

# Low enough that the first steps seldom overflow, since a short run would miss them.
FIRST_SCALE = 2.0**12
LARGEST_SCALE = 2.0**24
STEPS_BEFORE_DOUBLING = 500


class Guard:
    """At a non-finite loss or gradient, `failed` becomes 1. That step and all later ones are skipped."""

    def __init__(self, device: torch.device) -> None:
        self.failed = torch.zeros((), device=device)
        self.loss_scale = torch.ones((), device=device)
        self.state: dict[str, Tensor] = {}  # for a checkpoint

    def inspect(self, loss: Tensor, norm: Tensor, gradients: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Take `loss_scale` out of the gradients. Returns their norm, and 1 if the step is to be skipped."""
        self.failed = torch.where((loss + norm).isfinite(), self.failed, 1)
        return norm, self.failed

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        """A run that was in another precision until now starts with the first scale."""
        for key in self.state.keys() & saved.keys():
            self.state[key].copy_(saved[key])


class ScalingGuard(Guard):
    """fp16 would round small gradients to zero, so the loss is scaled up as far as its range allows.

    A step whose gradients overflow is skipped, and halves the scale. The run fails only where no
    scale can help.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.loss_scale.fill_(FIRST_SCALE)
        self._steps = torch.zeros((), device=device)  # since the scale last changed
        self.state = {"loss_scale.value": self.loss_scale, "loss_scale.steps": self._steps}

    def inspect(self, loss: Tensor, norm: Tensor, gradients: list[Tensor]) -> tuple[Tensor, Tensor]:
        scale = self.loss_scale
        fits = norm.isfinite()
        self.failed = torch.where(loss.isfinite() & (fits | (scale > 1)), self.failed, 1)

        # The optimizers' averages see a skipped step as a gradient of zero.
        factor = fits / scale
        for gradient in gradients:
            gradient.nan_to_num_(0, 0, 0)
        each("mul_", gradients, factor)

        self._steps.add_(1).mul_(fits).remainder_(STEPS_BEFORE_DOUBLING)
        grown = torch.where(self._steps == 0, 2 * scale, scale)
        scale.copy_(torch.where(fits, grown, scale / 2).clamp(1, LARGEST_SCALE))
        return torch.where(fits, norm * factor, 0), torch.where(fits, self.failed, 1)


def make_guard(hardware: Hardware) -> Guard:
    return ScalingGuard(hardware.device) if hardware.dtype == torch.float16 else Guard(hardware.device)
