import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from llama_small.model import fused_loss
from llama_small.model.fused_loss import FusedLoss


@pytest.fixture
def problem(monkeypatch):
    monkeypatch.setattr(fused_loss, "CPU_CHUNK_LOGITS", 1000)  # Several chunks, the last one short.
    torch.manual_seed(0)
    targets = torch.randint(97, (53,))
    targets[::5] = -100
    return torch.randn(53, 16, requires_grad=True), torch.randn(97, 16, requires_grad=True), targets


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("with_offsets", [False, True])
def test_the_fused_loss_and_its_gradients_match_the_plain_ones(problem, dtype, tolerance, with_offsets):
    hidden, head, targets = problem
    offsets = torch.rand(97) * 3 if with_offsets else None
    logits = hidden.double() @ head.double().T + (offsets if with_offsets else 0)
    plain, fused = F.cross_entropy(logits, targets, reduction="sum"), FusedLoss(dtype)(*problem, offsets)
    assert fused.item() == pytest.approx(plain.item(), rel=tolerance)
    for ours, theirs in zip(
        *(torch.autograd.grad(0.3 * loss, problem[:2]) for loss in (fused, plain)), strict=True
    ):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_scores_are_the_plain_loss_and_the_count_of_right_guesses(problem):
    hidden, head, targets = problem
    logits = (hidden @ head.T).detach()
    targets[1::5] = logits.argmax(1)[1::5]
    expected = [F.cross_entropy(logits, targets, reduction="sum"), (logits.argmax(1) == targets).sum()]
    assert_close(FusedLoss(torch.float32).score(*problem), torch.stack(expected))


def test_a_tie_is_not_a_right_guess_for_everyone(problem):
    hidden, head, targets = problem
    assert FusedLoss(torch.float32).score(hidden, head * 0, targets)[1] == (targets == 0).sum()


@pytest.mark.parametrize("tokens", [0, 53])
def test_no_targets_give_zero_loss_and_zero_gradients(problem, tokens):
    hidden, head, _ = problem
    loss = FusedLoss(torch.float32)(hidden[:tokens], head, torch.full((tokens,), -100))
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (hidden, head)))
