"""The 95%, the power and the advice, in seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from llama_small.comparison.findings import analyse
from llama_small.comparison.intervals import Comparison, comparable_means
from tests.comparison.simulation import (
    ADVISED_LOOKS,
    GRIDS,
    are_real,
    draw,
    draw_in_halves,
    every_pair,
    false_claims,
    power,
)
from tests.comparison.support import made_up

# Of four settings on two axes: all pairs, and each axis's average.
TWO_AXES = [*every_pair(4), [(0, 2), (1, 3)], [(0, 1), (2, 3)]]


@pytest.mark.parametrize("name", [name for name, deviations in GRIDS.items() if len(deviations) <= 8])
def test_at_most_5_percent_of_grids_make_a_false_claim_however_seeds_are_added(name):
    assert 0.005 < false_claims(draw(GRIDS[name], 10, 1500), [2, *ADVISED_LOOKS]) <= 0.05


@pytest.mark.parametrize(
    "scores", [lambda: draw([1] * 8 + [5] * 8, 10, 1000), lambda: draw_in_halves(16, 2, 10, 1000)]
)
def test_a_large_grid_of_two_kinds_of_settings_keeps_the_5_percent(scores):
    assert false_claims(scores(), ADVISED_LOOKS) <= 0.05


def test_a_look_after_every_seed_keeps_the_5_percent():
    assert 0.03 < false_claims(draw([1, 1], 60, 3000), range(2, 61)) <= 0.05


def test_an_average_keeps_the_5_percent_where_a_seed_moves_all_of_its_pairs_alike():
    scores = draw([1] * 4, 10, 1500) + 3 * draw([1, 1], 10, 1500, seed=1).repeat(2, axis=1)
    assert false_claims(scores, ADVISED_LOOKS, TWO_AXES) <= 0.05


def test_a_report_makes_the_claims_that_the_simulation_counts():
    scores = draw([1, 1, 1, 3], 4, 40) + np.c_[[0, 3, 6, 12]]
    simulated = are_real(scores, TWO_AXES, len(TWO_AXES))
    assert 0.2 < simulated.mean() < 0.8
    for grid, expected in zip(scores, simulated.T, strict=True):
        effects = analyse(made_up(grid), []).effects
        assert [effect.gain.is_real for effect in effects] == expected[6:].tolist()
        by_match = [gain.is_real for effect in effects for _, gain in effect.by_match]
        assert by_match == expected[[1, 4, 0, 5]].tolist()


@pytest.mark.parametrize(("settings", "seeds", "lead"), [(2, 5, 6), (4, 3, 10), (8, 5, 5), (16, 5, 5)])
def test_a_clear_lead_is_found(settings, seeds, lead):
    assert power(settings, seeds, lead, 500)[0] > 0.85


@pytest.mark.parametrize(("settings", "lead"), [(2, 2.0), (8, 2.0)])
def test_the_advised_seeds_find_the_difference_in_about_80_percent_of_grids(settings, lead):
    advised = []
    for grid in draw([1] * settings, 5, 60):
        grid[0] += grid[1].mean() - grid[0].mean() - lead
        advised.append(Comparison(grid.tolist()).seeds_to_resolve([(1, 0)]))
    assert 0.7 < power(settings, int(np.median(advised)), lead, 2000)[0] < 0.93


def test_a_quiet_pair_is_told_apart_although_most_settings_are_noisy():
    scores = draw([1, 1] + [50] * 6, 7, 200)
    scores[:, 0] -= 10
    assert are_real(scores, [[(0, 1)]], among=28).mean() > 0.9


def test_two_settings_get_scipys_paired_t_interval():
    (scores,) = draw([1, 3], 4, 1)
    estimate, margin = Comparison(scores.tolist()).difference([(0, 1)])
    expected = stats.ttest_rel(*scores).confidence_interval(1 - 0.018 / 2)
    assert (estimate - margin, estimate + margin) == pytest.approx(expected)


def test_means_with_missing_seeds_are_those_of_least_squares():
    (scores,) = draw([1] * 3, 5, 1)
    counts = [5, 3, 4]
    cells = [(row, seed) for row, count in enumerate(counts) for seed in range(count)]
    design = np.array([[*np.eye(3)[row], *np.eye(5)[seed]] for row, seed in cells])
    fitted = np.linalg.lstsq(design, [scores[cell] for cell in cells])[0]
    means = comparable_means([scores[row, :count].tolist() for row, count in enumerate(counts)])
    assert means == pytest.approx(fitted[:3] + fitted[3:].mean())


def test_accuracies_that_agree_to_the_question_are_no_proof():
    scores = [[0.5, 0.5, 0.5], [0.6, 0.6, 0.6]]
    assert not Comparison(scores, resolution=1 / 10).difference([(1, 0)]).is_real
    assert Comparison(scores, resolution=1 / 1000).difference([(1, 0)]).is_real
