"""What a grid will cost, and what is odd about it, before anything is trained."""

from collections import Counter

from llama_small.ablation.grid import PINNED, Cell, Grid
from llama_small.comparison.labels import label, plural, value_text
from llama_small.comparison.results import aligned
from llama_small.config.fields import flag_name
from llama_small.console import short


def describe_grid(grid: Grid, unfinished: list[Cell], jobs: int) -> str:
    settings = grid.settings
    to_train = Counter(label(cell.points[0]) for cell in unfinished)
    rows = [["setting", "steps", "warmup", "tokens", "to train"]]
    notes = [f"Skipped, {label(point)}: {reason}." for point, reason in grid.skipped]
    for cell in settings:
        name = label(cell.points[0])
        plan = cell.experiment.plan
        rows.append(
            [name, f"{plan.steps:,}", f"{plan.warmup_steps:,}", short(plan.tokens), str(to_train[name])]
        )
        notes += [f"The same experiment as {name}, so run once: {label(other)}." for other in cell.points[1:]]
        if plan.warmup_steps > plan.steps / 2:
            notes.append(f"Mostly warmup ({plan.warmup_steps / plan.steps:.0%} of its steps): {name}.")
    for name in (*PINNED, "weight_decay"):
        values = dict.fromkeys(value_text(getattr(cell.experiment.plan, name)) for cell in settings)
        if name not in grid.axes:
            cause = "for all cells" if len(values) == 1 else "as each cell's recipe, model and length have it"
            notes.append(f"{flag_name(name)} is {' or '.join(values)}, {cause}.")
    plans = [cell.experiment.plan for cell in unfinished]
    total = (
        f"{plural(len(settings), 'setting')} x {plural(len(grid.seeds), 'seed')} = "
        f"{plural(len(grid.cells), 'cell')}. "
        f"To train: {plural(len(plans), 'cell')}, {sum(plan.steps for plan in plans):,} steps, "
        f"{short(sum(plan.tokens for plan in plans))} tokens"
    )
    if unfinished:
        total += f", {sum(cell.flop for cell in unfinished):.1e} FLOP, {jobs} at a time"
    return "\n".join(["", aligned(rows), "", *notes, total + "."])
