"""Seeded simulations of whole grids, judged by the sentences that a reader would get."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from llama_small.comparison.findings import analyse
from llama_small.comparison.intervals import Comparison
from llama_small.comparison.trials import Trial
from llama_small.comparison.verdict import make_verdict

PLAN = {"recipe": "fast", "lr": 0.003, "seq_len": 128}


def made_up(scores, validation="text"):
    """Trials over as many two-valued axes as the rows of `scores` need."""
    config = {
        "settings": PLAN,
        "requested": {},
        "fingerprints": {"validation": validation, "tokenizer": "t", "data": "d"},
    }
    axes = "abcd"[: int(math.log2(len(scores)))]
    points = [dict(zip(axes, values, strict=True)) for values in itertools.product("01", repeat=len(axes))]
    return [
        Trial(
            Path("x"),
            "finished",
            config,
            {},
            [{"step": 1, "tokens": 1, "val_loss": score}],
            "",
            [point],
            seed,
        )
        for point, row in zip(points, scores, strict=True)
        for seed, score in enumerate(row)
        if not np.isnan(score)
    ]


def noise(generator, settings, seeds):
    return 5 + 0.01 * (generator.normal(size=(settings, seeds)) + 2 * generator.normal(size=seeds))


def claims(findings):
    verdict = make_verdict(findings)
    said = any("beat" in sentence for sentence in [verdict.headline, *verdict.effects])
    return said or any(gain.is_real for effect in findings.effects for _, gain in effect.by_match)


@pytest.mark.parametrize(("settings", "seeds"), [(8, 3), (16, 3), (8, 5)])
def test_equal_settings_are_told_apart_in_at_most_5_percent_of_grids(settings, seeds):
    generator, grids = np.random.default_rng(settings), 1000
    false = sum(claims(analyse(made_up(noise(generator, settings, seeds)), [])) for _ in range(grids))
    assert 0.01 < false / grids <= 0.05 + 2 * math.sqrt(0.05 * 0.95 / grids)


@pytest.mark.parametrize("settings", [8, 16])
def test_an_effect_of_five_deviations_is_found_with_five_seeds(settings):
    generator, found = np.random.default_rng(0), 0
    for _ in range(200):
        scores = noise(generator, settings, 5)
        scores[0] -= 0.05
        best, *others = analyse(made_up(scores), []).ranked
        found += set(best.points[0].values()) == {"0"} and all(other.behind.is_real for other in others)
    assert found >= 0.9 * 200


def test_two_settings_get_the_paired_t_interval():
    scores = noise(np.random.default_rng(1), 2, 4)
    estimate, margin = Comparison(scores).difference([(0, 1)])
    assert (estimate - margin, estimate + margin) == pytest.approx(
        stats.ttest_rel(*scores).confidence_interval()
    )


def test_settings_without_shared_seeds_get_scipys_tukey_intervals():
    groups, scores = noise(np.random.default_rng(1), 3, 3), np.full((3, 9), np.nan)
    for row in range(3):
        scores[row, 3 * row : 3 * row + 3] = groups[row]
    estimate, margin = Comparison(scores).difference([(0, 2)])
    assert estimate + margin == pytest.approx(stats.tukey_hsd(*groups).confidence_interval().high[0, 2])


def test_a_missing_bad_seed_doesnt_flatter_a_setting():
    scores = np.array([[5.0, 5.001, 6.0], [5.1, 5.1, np.nan]])
    assert analyse(made_up(scores), []).ranked[0].points == [{"a": "0"}]


def test_noisy_and_diverged_settings_dont_spoil_the_pool():
    scores = noise(np.random.default_rng(2), 8, 3)
    scores[0] -= 0.1
    scores[5:] += [[0.5, 2, 1], [3, 0.2, 1], [1, 1, 9]]
    trials = made_up(scores)
    trials[-1].status = "diverged"
    findings = analyse(trials, [])
    assert [setting.is_noisy for setting in findings.ranked] == [False] * 5 + [True] * 2
    assert findings.noise < 0.02
    assert all(setting.behind.is_real for setting in findings.ranked[1:5])
    assert findings.unranked[0].unranked_because == "diverged in 1 of 3 runs"


def test_effects_reversals_and_ties_are_put_in_words():
    wobble = 0.002 * np.array([[1, -1, 0], [-1, 1, 0], [0, 1, -1], [0, -1, 1]])
    effects = make_verdict(analyse(made_up(np.c_[[5.0, 5.3, 5.2, 5.1]] + wobble), [])).effects
    assert any(s.startswith("b 0 beat b 1 by 0.100") and s.endswith("on average.") for s in effects)
    assert any(
        s.startswith("Reversal: b 0 beat b 1 by 0.3") and "with a 0, but lost by 0.1" in s for s in effects
    )
    hidden = make_verdict(analyse(made_up(np.c_[[5.0, 5.010, 5.2, 5.194]] + wobble), [])).effects
    assert hidden[-1].startswith("But b 0 did beat b 1 by 0.010")
    (tie,) = make_verdict(analyse(made_up(np.c_[[5.0, 5.005]] + wobble[:2]), [])).effects
    assert tie == "a 0 and a 1 can't be told apart with 3 seeds; about 5 would resolve 0.005."


def test_one_seed_ranks_and_says_that_the_noise_is_unknown():
    findings = analyse(made_up(np.c_[[5.0, 4.0]]), [])
    verdict = make_verdict(findings)
    assert verdict.headline.startswith("Best: a 1")
    assert "noise is unknown" in verdict.headline
    assert "Only one learning rate" in verdict.notes[0]
    assert not claims(findings)


def test_runs_on_other_text_are_never_ranked():
    findings = analyse(made_up(np.array([[5.0, 5], [6, 6]])) + made_up(np.c_[[1.0, 1.0]], "other"), [])
    assert [setting.mean for setting in findings.ranked] == pytest.approx([5, 6])
    assert {setting.unranked_because for setting in findings.unranked} == {"validated on other text"}
