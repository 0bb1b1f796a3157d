"""Thousands of grids with a known truth at once. These print the manual's tables:

python -m tests.comparison.simulation          # made-up scores
python -m tests.comparison.simulation STUDY    # real ones, from a study of two settings with many seeds
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np

from llama_small.comparison.intervals import Noise

ADVISED_LOOKS = (3, 4, 5, 7, 10)
# Each setting's deviation.
GRIDS = {
    "2, equally noisy": [1, 1],
    "4, equally noisy": [1] * 4,
    "16, equally noisy": [1] * 16,
    "3, one 8 times noisier": [1, 1, 8],
    "4, one 5 times noisier": [1, 1, 1, 5],
    "6, noise from 1 to 8 times": np.geomspace(1, 8, 6),
    "6, noise from 1 to 100 times": np.geomspace(1, 100, 6),
    "8, one 5 times noisier": [1] * 7 + [5],
    "8, two 6 times noisier": [1] * 6 + [6] * 2,
    "16, four 4 times noisier": [1] * 12 + [4] * 4,
    "16, eight 5 times noisier": [1] * 8 + [5] * 8,
}
# Settings, and the deviation by which a seed moves one half of them alike, as it may two recipes.
HALVED_GRIDS = [(4, 4), (8, 3), (16, 2), (16, 4)]
# Settings, seeds, and the first setting's lead in deviations.
LEADS = [
    (2, 3, 10),
    (2, 5, 5),
    (4, 3, 5),
    (4, 3, 10),
    (8, 3, 5),
    (8, 3, 10),
    (8, 5, 5),
    (16, 5, 5),
    (8, 10, 3),
]


def draw(deviations, seeds, grids, seed=0):
    """Scores (grids, settings, seeds) with no real difference. A seed moves all of the settings too."""
    generator = np.random.default_rng(seed)
    noise = generator.normal(size=(grids, len(deviations), seeds)) * np.c_[deviations]
    return noise + 2 * generator.normal(size=(grids, 1, seeds))


def draw_in_halves(settings, deviation, seeds, grids):
    of_each_half = draw([deviation] * 2, seeds, grids, seed=1)
    return draw([1] * settings, seeds, grids) + of_each_half.repeat(settings // 2, axis=1)


def every_pair(settings):
    return [[pair] for pair in itertools.combinations(range(settings), 2)]


def are_real(scores, claims, among):
    """(claims, grids). A claim is a list of pairs, and `among` counts all that a report may make."""
    noise = Noise(scores)
    means = scores.mean(-1)
    return np.array(
        [
            abs(np.mean([means[:, a] - means[:, b] for a, b in pairs], 0)) > noise.margin(pairs, among)
            for pairs in claims
        ]
    )


def false_claims(scores, looks, claims=None):
    """The share of grids in which any look makes one."""
    claims = claims or every_pair(scores.shape[1])
    return np.any([are_real(scores[..., :n], claims, len(claims)).any(0) for n in looks], 0).mean()


def power(settings, seeds, lead, grids):
    """How often the first setting beats a given other one, and all of them."""
    scores = draw([1] * settings, seeds, grids)
    scores[:, 0] -= lead
    claims = every_pair(settings)
    found = are_real(scores, claims[: settings - 1], len(claims))
    return found[0].mean(), found.all(0).mean()


def dealt(pools, settings_from, seeds, grids):
    """Grids with no real difference, from real runs. No grid has a run twice."""
    generator = np.random.default_rng(0)
    parts = []
    for pool, settings in zip(pools, settings_from, strict=True):
        shuffled = generator.permuted(np.tile(pool - pool.mean(), (grids, 1)), axis=1)
        parts.append(shuffled[:, : settings * seeds].reshape(grids, settings, seeds))
    return np.concatenate(parts, axis=1)


def print_made_up():
    print("False claims at 3 seeds, at 3, 4, 5, 7 and 10, and at every count from 2 to 20")
    grids = {name: draw(deviations, 20, 10_000) for name, deviations in GRIDS.items()}
    for settings, deviation in HALVED_GRIDS:
        grids[f"{settings}, in halves, {deviation}"] = draw_in_halves(settings, deviation, 20, 10_000)
    for name, scores in grids.items():
        scores = scores[:3000] if scores.shape[1] >= 16 else scores
        print(name, *(f"{false_claims(scores, looks):.1%}" for looks in ([3], ADVISED_LOOKS, range(2, 21))))
    print("Power against one other setting, and against all")
    for case in LEADS:
        print(case, *(f"{share:.0%}" for share in power(*case, 4000)))


def print_real(study):
    cells = json.loads(Path(study, "results.json").read_text())["cells"]
    pools = [np.array([cell["best_val_loss"] for cell in cells if cell["rank"] == rank]) for rank in (1, 2)]
    pools.sort(key=np.std)
    print("Deviations", *(f"{pool.std(ddof=1):.4f}" for pool in pools))
    print("Quiet and noisy settings, and false claims at 3 seeds, and at 3, 4, 5, 7 and 10")
    for settings_from in [(2, 0), (4, 0), (0, 2), (0, 4), (1, 1), (3, 1), (4, 4)]:
        scores = dealt(pools, settings_from, 10, 4000)
        print(settings_from, *(f"{false_claims(scores, looks):.1%}" for looks in ([3], ADVISED_LOOKS)))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print_real(sys.argv[1])
    else:
        print_made_up()
