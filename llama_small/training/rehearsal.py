"""Trying a researcher's own code on a few tokens, so that a mistake shows before any long work."""

import math
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from llama_small.config.fields import flag_name
from llama_small.config.plan import Plan
from llama_small.errors import UserError
from llama_small.model.building import Variant, fill, model_with, seeded, unset_shapes, weights_of
from llama_small.model.llama import Llama
from llama_small.model.probes import agree, is_causal, is_plain_llama, probe_tokens
from llama_small.recipes.torch_optimizer import TorchOptimizer
from llama_small.training.request import Request

Function = Callable[..., Any]


def rehearse(request: Request, plan: Plan) -> None:
    rehearsals = {"variant": _variant, "optimizer": _optimizer, "scheduler": _scheduler, "loss": _loss}
    for setting, code in request.own_code.items():
        flag = f"{flag_name(setting)} {code.reference}"
        try:
            with seeded(0):
                rehearsals[setting](code.function, plan)
        except UserError as error:
            raise UserError(f"{flag}: {error}") from None
        except Exception as error:
            raise UserError(f"{flag} failed:\n{traceback.format_exc().rstrip()}") from error


def _variant(change: Function, plan: Plan) -> None:
    model = Llama(plan.architecture)
    fill(model, {name: 0.02 * torch.randn(shape) for name, shape in unset_shapes(model).items()})
    variant = Variant(change, plan.seed)
    was_plain = is_plain_llama(plan.architecture)
    variant.apply(model)
    if was_plain and not is_plain_llama(plan.architecture):
        raise UserError(
            "it changes a class or a function, and so every other model in this process. Change only the "
            "model that it is given, and in a notebook restart Python."
        )
    tokens = probe_tokens(model, most=8)
    model.logits(model(tokens)).sum().backward()
    if not is_causal(model):
        raise UserError("with it, the model sees later tokens, and its loss would mean nothing.")
    reopened = model_with(plan.architecture, weights_of(model), variant).eval()
    if not agree(reopened.logits(reopened(tokens)), model.eval().logits(model(tokens))):
        raise UserError(
            "the model computes something else when it is opened again. Keep what the variant derives from "
            "the weights in a parameter or a buffer, and draw random values from torch."
        )


def _optimizer(make: Function, plan: Plan) -> None:
    def weights() -> dict[str, torch.Tensor]:
        return {"matrix": torch.ones(4, 6), "gain": torch.ones(6)}

    def take_step(optimizer: TorchOptimizer, step: int) -> None:
        with seeded(step):
            gradients = {name: torch.randn_like(weight) for name, weight in weights().items()}
            optimizer.step(gradients, step, 1.0, torch.zeros(()))

    unbroken = TorchOptimizer(weights(), plan.lr, make)
    take_step(unbroken, 0)
    copied = {name: weight.clone() for name, weight in unbroken.weights.items()}
    resumed = TorchOptimizer(weights() | copied, plan.lr, make)
    resumed.restore(unbroken.saved())
    take_step(unbroken, 1)
    take_step(resumed, 1)
    if not all(map(torch.equal, unbroken.weights.values(), resumed.weights.values())):
        raise UserError(
            "it would resume with other steps, since its state_dict() lacks some of its state. "
            "Keep counters and the like in self.state or in its groups."
        )


def _scheduler(shape: Function, plan: Plan) -> None:
    for progress in np.linspace(0, 1, 200, endpoint=False).tolist():
        if not 0 <= (share := float(shape(progress))) < math.inf:
            raise UserError(f"it gives {share} at {progress:g}, which is no share of the learning rate.")


def _loss(loss: Function, plan: Plan) -> None:
    logits = torch.randn(3, plan.architecture.vocab_size, requires_grad=True)
    losses = loss(logits, torch.arange(3))
    if getattr(losses, "shape", None) != (3,):
        raise UserError('it must give a loss for each token, as F.cross_entropy(..., reduction="none") does.')
    losses.sum().backward()
