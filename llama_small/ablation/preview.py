"""What a grid will cost, and what is odd about it, before anything is trained."""

from collections import Counter

from llama_small.ablation.grid import FOLLOW_THE_LENGTH, Cell, Grid
from llama_small.ablation.runner import Machine
from llama_small.comparison.labels import label, plural, value_text
from llama_small.comparison.results import aligned
from llama_small.config.fields import flag_name
from llama_small.console import duration, short
from llama_small.data.dataset import validation_tokens
from llama_small.training.cadence import Cadence, validation_cost
from llama_small.training.sampled_softmax import flops_per_token

# Rough costs, fitted on a CPU: the share of its peak that products reach, and what doesn't scale with them.
EFFICIENCY, SECONDS_PER_LAYER_STEP, SECONDS_PER_CELL, SECONDS_TO_START = 0.45, 0.004, 1.0, 30
MUON_FLOPS = 20  # for each weight of a block and each unit of the width


def describe_grid(grid: Grid, unfinished: list[Cell], machine: Machine) -> str:
    settings = [cell for cell in grid.cells if cell.experiment.plan.seed == grid.seeds[0]]
    to_train = Counter(label(cell.points[0]) for cell in unfinished)
    rows = [["setting", "steps", "warmup", "tokens", "to train"]]
    notes = [f"Skipped, {label(point)}: {reason}." for point, reason in grid.skipped]
    for cell in settings:
        name, plan = label(cell.points[0]), cell.experiment.plan
        rows.append(
            [name, f"{plan.steps:,}", f"{plan.warmup_steps:,}", short(plan.tokens), str(to_train[name])]
        )
        notes += [f"The same experiment as {name}, so run once: {label(other)}." for other in cell.points[1:]]
        if plan.warmup_steps > plan.steps / 2:
            notes.append(f"Mostly warmup ({plan.warmup_steps / plan.steps:.0%} of its steps): {name}.")
    for name in FOLLOW_THE_LENGTH:
        values = dict.fromkeys(value_text(getattr(cell.experiment.plan, name)) for cell in settings)
        if name not in grid.axes:
            cause = "for all cells" if len(values) == 1 else "as each cell's recipe and model have it"
            notes.append(f"{flag_name(name)} is {' or '.join(values)}, {cause}.")
    plans = [cell.experiment.plan for cell in unfinished]
    total = (
        f"{plural(len(settings), 'setting')} x {plural(len(grid.seeds), 'seed')} = "
        f"{plural(len(grid.cells), 'cell')}. "
        f"To train: {plural(len(plans), 'cell')}, {sum(plan.steps for plan in plans):,} steps, "
        f"{short(sum(plan.tokens for plan in plans))} tokens"
    )
    if unfinished:
        total += f", roughly {duration(grid_seconds(unfinished, machine))} with {plural(machine.jobs, 'job')}"
    return "\n".join(["", aligned(rows), "", *notes, total + "."])


def grid_seconds(cells: list[Cell], machine: Machine) -> float:
    seconds = [cell_seconds(cell, machine) for cell in cells]
    return SECONDS_TO_START + max(sum(seconds) / machine.jobs, *seconds)


def cell_seconds(cell: Cell, machine: Machine) -> float:
    plan, data, model = cell.experiment.plan, cell.experiment.data, cell.experiment.architecture
    cadence = Cadence.of(plan, cell.experiment.settings, data.size.tokens, validation_tokens(data))
    validations = 1 + min(plan.steps / cadence.eval_every, 30 if cadence.thins_out else plan.steps)
    flops = plan.batch_tokens * flops_per_token(plan, 0)
    flops += MUON_FLOPS * model.layers * model.block_weights * model.dim * (plan.optimizer == "muon")
    step = flops / (EFFICIENCY * machine.flops_per_job) + SECONDS_PER_LAYER_STEP * model.layers
    return SECONDS_PER_CELL + step * (
        plan.steps + validations * validation_cost(plan, validation_tokens(data))
    )
