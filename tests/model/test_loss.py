import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from llama_small.model import loss as loss_module
from llama_small.model.loss import HeadLoss
from llama_small.training.sampled_softmax import draw_candidates


@pytest.fixture
def problem(monkeypatch):
    monkeypatch.setitem(loss_module.CHUNK_LOGITS, "cpu", 1000)  # Several chunks, the last one short.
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
    plain, fused = F.cross_entropy(logits, targets, reduction="sum"), HeadLoss(dtype)(*problem, offsets)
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
    assert_close(HeadLoss(torch.float32).score(*problem), torch.stack(expected))


def test_a_tie_is_not_a_right_guess_for_everyone(problem):
    hidden, head, targets = problem
    assert HeadLoss(torch.float32).score(hidden, head * 0, targets)[1] == (targets == 0).sum()


@pytest.mark.parametrize("tokens", [0, 53])
def test_no_targets_give_zero_loss_and_zero_gradients(problem, tokens):
    hidden, head, _ = problem
    loss = HeadLoss(torch.float32)(hidden[:tokens], head, torch.full((tokens,), -100))
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, (hidden, head)))


def test_candidates_hold_every_target_and_estimate_the_softmax_total_without_bias():
    draw = np.random.default_rng(0)
    frequencies, numerators = 1 / np.arange(1, 3001), draw.lognormal(size=3000)
    targets = np.append(draw.integers(3000, size=100), -100)
    totals = []
    for step in range(400):
        candidates = draw_candidates(targets, frequencies, 512, seed=0, step=step)
        assert len(set(candidates.pieces)) == 512
        assert (candidates.pieces[candidates.locate(targets)[:-1]] == targets[:-1]).all()
        totals.append(numerators[candidates.pieces] @ np.exp(candidates.offsets))
    assert np.std(totals) > 0
    assert abs(np.mean(totals) - numerators.sum()) < 3 * np.std(totals) / 400**0.5


def test_many_distinct_targets_get_more_candidates_and_then_the_exact_loss():
    frequencies = np.ones(3000)
    assert len(draw_candidates(np.arange(700), frequencies, 512, 0, 0).pieces) >= 1400
    assert draw_candidates(np.arange(1600), frequencies, 512, 0, 0) is None
