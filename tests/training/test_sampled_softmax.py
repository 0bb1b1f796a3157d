import numpy as np

from llama_small.training.sampled_softmax import draw_candidates


def test_candidates_hold_every_target_and_estimate_the_softmax_total_without_bias():
    draw = np.random.default_rng(0)
    frequencies, numerators = 1 / np.arange(1, 3001), draw.lognormal(size=3000)
    targets = np.append(draw.integers(3000, size=100), -100)
    totals = []
    for step in range(400):
        candidates = draw_candidates(targets, frequencies, 512, seed=0, step=step)
        assert len(set(candidates.tokens)) == 512
        assert (candidates.tokens[candidates.locate(targets)[:-1]] == targets[:-1]).all()
        totals.append(numerators[candidates.tokens] @ np.exp(candidates.offsets))
    assert np.std(totals) > 0
    assert abs(np.mean(totals) - numerators.sum()) < 3 * np.std(totals) / 400**0.5


def test_many_distinct_targets_get_more_candidates_and_then_the_exact_loss():
    frequencies = np.ones(3000)
    assert len(draw_candidates(np.arange(700), frequencies, 512, 0, 0).tokens) >= 875
    assert draw_candidates(np.arange(2400), frequencies, 512, 0, 0) is None
