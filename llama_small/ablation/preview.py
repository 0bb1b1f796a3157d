"""What a grid will cost, and what is odd about it, before anything is trained."""

from collections import Counter
from typing import Any

from llama_small.ablation.grid import PINNED, Cell, Grid
from llama_small.comparison.labels import label, plural, value_text
from llama_small.config.fields import flag_name
from llama_small.config.grid_settings import GridSettings
from llama_small.console import aligned, short


def describe_grid(grid: Grid, settings: GridSettings, unfinished: list[Cell], jobs: int) -> str:
    to_train = Counter(label(cell.points[0]) for cell in unfinished)
    rows = [["setting", "steps", "warmup", "tokens", "to train"]]
    notes = [f"Skipped, {label(point)}: {reason}." for point, reason in grid.skipped]
    for cell in grid.settings:
        name = label(cell.points[0])
        plan = cell.experiment.plan
        rows.append(
            [name, f"{plan.steps:,}", f"{plan.warmup_steps:,}", short(plan.tokens), str(to_train[name])]
        )
        notes += [f"The same experiment as {name}, so run once: {label(other)}." for other in cell.points[1:]]
        if plan.warmup_steps > plan.steps / 2:
            notes.append(f"Mostly warmup ({plan.warmup_steps / plan.steps:.0%} of its steps): {name}.")
    for name in (*PINNED, "weight_decay"):
        values = dict.fromkeys(value_text(getattr(cell.experiment.plan, name)) for cell in grid.settings)
        if name not in grid.axes:
            cause = "for all cells" if len(values) == 1 else "as each cell's recipe, model and length have it"
            notes.append(f"{flag_name(name)} is {' or '.join(values)}, {cause}.")
    total = f"{_design(grid, settings)} To train: {describe_cells(unfinished)}"
    if unfinished:
        total += f", {jobs} at a time"
    return "\n".join(["", aligned(rows), "", *notes, total + "."])


def describe_cells(cells: list[Cell]) -> str:
    if not cells:
        return plural(0, "cell")
    steps = sum(cell.experiment.plan.steps for cell in cells)
    tokens = sum(cell.experiment.plan.tokens for cell in cells)
    flop = sum(cell.flop for cell in cells)
    return f"{plural(len(cells), 'cell')}, {steps:,} steps, {short(tokens)} tokens, {flop:.1e} FLOP"


def planned_cell(cell: Cell, is_done: bool) -> dict[str, Any]:
    plan = cell.experiment.plan
    sizes = {"steps": plan.steps, "tokens": plan.tokens, "flop": cell.flop}
    return {**cell.points[0], "seed": cell.seed, **sizes, "is_done": is_done}


def _design(grid: Grid, settings: GridSettings) -> str:
    count = plural(len(grid.settings), "setting")
    seeds = plural(len(grid.seeds), "seed")
    if settings.best_of:
        axes = " and ".join(map(flag_name, settings.best_of))
        design = f"One seed of {count} chooses {axes}, and those chosen then get {seeds}."
    else:
        design = f"{count} x {seeds} = {plural(len(grid.settings) * len(grid.seeds), 'cell')}."
    if settings.resolve:
        design += f" Where the question stays open, seeds are added, up to {settings.max_seeds}."
    return design
