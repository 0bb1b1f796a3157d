import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from llama_small.api import load
from llama_small.errors import DivergedError, UserError
from llama_small.execution import guard
from llama_small.model.fused_loss import FusedLoss
from tests.support import curve, during_step, final_bytes, make_trainer, run, stop_after


@pytest.fixture
def half(small):
    return small | {"precision": "fp16", "log_every": 1}


@pytest.mark.parametrize("kind", ["fast", "llama", "lora"])
def test_fp16_follows_fp32s_losses_and_gradients(small, tuning, kind):
    values = tuning | {"lora": True} if kind == "lora" else small | {"recipe": kind}
    for precision in ("fp32", "fp16"):
        run(values, precision=precision, out=precision, log_every=1)
    assert not any(curve("fp16", "skipped_steps"))
    assert curve("fp16") != curve("fp32")
    for name, tolerance in [("loss", 0.005), ("val_loss", 0.005), ("grad_norm", 0.03)]:
        assert curve("fp16", name) == pytest.approx(curve("fp32", name), rel=tolerance)


@pytest.mark.parametrize("recipe", ["llama", "fast"])
def test_an_overflow_skips_steps_until_the_scale_fits(half, recipe):
    trainer, batches, _ = make_trainer(half | {"recipe": recipe})
    trainer.train_step(batches(0), 1)
    before = copy.deepcopy(trainer.weights)
    trainer.guard.loss_scale.fill_(2.0**24)
    skipped = 0
    while trainer.train_step(batches(1), 1).skipped:
        skipped += 1
        assert not trainer.guard.failed
        assert_close(trainer.weights, before, atol=0, rtol=0)
    assert skipped > 0
    assert trainer.guard.loss_scale == 2.0 ** (24 - skipped)
    assert not any(torch.equal(weight, before[name]) for name, weight in trainer.weights.items())
    assert all(part.isfinite().all() for one in trainer.optimizers for part in one.saved().values())


def test_a_resumed_run_keeps_its_scale_and_ends_with_the_same_bytes(half, monkeypatch):
    monkeypatch.setattr(guard, "FIRST_SCALE", 2.0**19)
    monkeypatch.setattr(guard, "STEPS_BEFORE_DOUBLING", 3)
    unbroken = run(half, out="unbroken").folder
    stop_after(5, half | {"out": "resumed"})
    assert final_bytes(run(half, out="resumed").folder) == final_bytes(unbroken)
    scales = curve(unbroken, "loss_scale")
    assert curve("resumed", "loss_scale") == scales
    assert {0.5, 2} <= {after / before for before, after in zip([2**19, *scales], scales, strict=False)}


def test_a_loss_that_no_scale_can_cure_is_a_divergence(half):
    with (
        during_step(3, lambda trainer: trainer.weights["norm.weight"].fill_(1e6)),
        pytest.raises(DivergedError, match=r"step 4 .*--precision fp32"),
    ):
        run(half)


def test_gradients_that_overflow_at_every_scale_fail():
    scaling = guard.ScalingGuard(torch.device("cpu"))
    for _ in range(13):
        assert not scaling.failed
        scaling.inspect(torch.tensor(1.0), torch.tensor(math.inf), [torch.ones(1)])
    assert scaling.failed


@pytest.mark.parametrize(("tokens", "vocab_size"), [(4, 130_000), (30_000, 8)])
def test_the_fused_loss_stays_in_range_for_a_large_vocabulary_or_batch(tokens, vocab_size):
    torch.manual_seed(0)
    hidden = (torch.randn(tokens, 4) + 4).requires_grad_()
    head = (0.01 * torch.randn(vocab_size, 4)).requires_grad_()
    targets = torch.zeros(tokens, dtype=torch.int64)
    plain = F.cross_entropy(F.linear(hidden, head), targets, reduction="sum")
    fused = FusedLoss(torch.float16)(hidden, head, targets)
    for ours, expected in zip(*(torch.autograd.grad(x, [hidden, head]) for x in (fused, plain)), strict=True):
        assert (ours - expected).norm() < 0.01 * expected.norm()


def test_generating_refuses_values_past_fp16s_range(pretrained, monkeypatch):
    model = load(pretrained, device="cpu", precision="fp16")
    weights = model.stored.weights()
    weights["layers.0.post_attention_layernorm.weight"] = torch.full((32,), 3e3)
    monkeypatch.setattr(model.stored, "weights", lambda: weights)
    with pytest.raises(UserError, match="--precision fp32"):
        model.generate("The")
