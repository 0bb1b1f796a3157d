"""Which cells to train next. It follows from the finished cells alone, so any command can go on from them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from llama_small.ablation.grid import Cell, Grid
from llama_small.comparison.findings import Findings
from llama_small.config.grid_settings import GridSettings


def rounds(
    grid: Grid, settings: GridSettings, judge: Callable[[list[Cell]], Findings]
) -> Iterator[list[Cell]]:
    """Each round has the cells of those before it. They must all have ended before the next is asked for."""
    candidates = grid.settings
    choosing = []
    if settings.best_of:
        choosing = [replace(cell, chooses=True) for cell in grid.settings]
        yield choosing
        chosen = [choice.best for choice in judge(choosing).choices]
        candidates = [replace(cell, points=[p for p in cell.points if p in chosen]) for cell in grid.settings]
        candidates = [cell for cell in candidates if cell.points]

    # The seed that chose a value would flatter it.
    spent_seeds = 1 if settings.best_of else 0
    counts = {str(cell.points[0]): len(grid.seeds) for cell in candidates}
    made: dict[tuple[int, str], Cell] = {}
    while True:
        for index in range(max(counts.values(), default=0)):
            for cell in candidates:
                name = str(cell.points[0])
                if index < counts[name] and (index, name) not in made:
                    made[index, name] = cell.with_flags(seed=grid.seed_at(spent_seeds + index))
        cells = [*choosing, *made.values()]
        yield cells
        if not settings.resolve:
            return
        wanted = _with_another_seed(counts, judge(cells), settings.resolve, settings.max_seeds)
        if wanted == counts:
            return
        counts = wanted


def _with_another_seed(
    counts: dict[str, int], findings: Findings, distance: float, most: int
) -> dict[str, int]:
    """For each setting whose question is still open, and for the first, which it is compared with."""
    wanted = dict(counts)
    for setting in findings.unresolved(distance):
        pair = [str(one.points[0]) for one in (setting, findings.ranked[0])]
        shared = min(counts[name] for name in pair)
        for name in pair:
            wanted[name] = max(wanted[name], min(shared + 1, most))
    return wanted
