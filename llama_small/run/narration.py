"""The plan before a run and the summary after it."""

import shlex
import textwrap
from pathlib import Path
from statistics import fmean
from typing import Any

from llama_small.config.plan import Plan
from llama_small.console import duration, printable, short
from llama_small.data.dataset import Dataset
from llama_small.execution.hardware import Hardware
from llama_small.file_names import BEST, CONFIG_FILE, METRICS_FILE
from llama_small.run.metrics import read_events
from llama_small.training.experiment import Experiment

NOTICEABLE_LOSS = 0.01


def describe_plan(experiment: Experiment, hardware: Hardware, ranks: int, rows: int, out: Path) -> str:
    plan, data, model = experiment.plan, experiment.data, experiment.architecture
    execution = experiment.settings.execution
    loss = (
        f"softmax sampled over {plan.scored_pieces(0):,} pieces" if plan.loss == "sampled" else "exact loss"
    )
    layout = "FSDP2" if execution.fsdp else "data parallel"
    if execution.tensor_parallel > 1:
        layout = (
            f"{execution.tensor_parallel} tensor parallel x {ranks // execution.tensor_parallel} {layout}"
        )
    lines = [
        f"model     {short(model.parameters)} parameters: {model.layers} layers, width {model.dim}, "
        f"context {model.context}, {model.vocab_size:,} pieces",
        *_describe_start(experiment),
        "data      " + "\n          ".join(data.describe(plan)),
        f"length    {plan.steps:,} steps of {plan.batch_size} rows: {short(plan.tokens)} tokens, "
        f"{plan.tokens / data.size.tokens:.2f} epochs",
        f"recipe    {'AdamW' if experiment.base else plan.recipe}: rate {plan.lr:g}, {plan.scheduler}, "
        f"{plan.warmup_steps:,} warmup steps, {loss}",
        f"device    {hardware}, {rows} rows a pass" + f"; {ranks} processes, {layout}" * (ranks > 1),
        f"folder    {out}",
    ]
    return "\n".join(lines)


def _describe_start(experiment: Experiment) -> list[str]:
    base, lora, seq_len = experiment.base, experiment.plan.lora, experiment.architecture.seq_len
    if not base:
        return []
    lines = [
        f"from      {base.name}"
        + (f", with LoRA of rank {lora.rank} on {' '.join(lora.targets)}" if lora else "")
    ]
    if seq_len > base.architecture.context:
        lines.append(
            f"          Rows of up to {seq_len:,} tokens pass the {base.architecture.context:,} that it was "
            "trained on: it has to learn the later positions too."
        )
    return lines


def describe_result(summary: dict[str, Any], experiment: Experiment, out: Path) -> str:
    plan, start = experiment.plan, summary.get("first_val_loss")
    folder, config = shlex.quote(str(out)), shlex.quote(str(out / CONFIG_FILE))
    overfits = summary["final_val_loss"] > summary["best_val_loss"] + NOTICEABLE_LOSS
    change = "--dropout 0.1" if overfits and plan.dropout < 0.1 else f"--max-tokens {3 * plan.tokens}"
    if overfits and plan.dropout >= 0.1:
        change = f"--max-steps {summary['best_step']}"
    trend = (
        f"Validation loss rose after that, to {summary['final_val_loss']:.4f}: the model is overfitting."
        if overfits
        else _trend(read_events(out / METRICS_FILE), plan)
    )
    if start is not None:
        verdict = "That is no better than" if summary["best_val_loss"] >= start else "That is down from"
        trend = f"{verdict} the {start:.4f} before training. {trend}"
    return f"""
Sample from the last step:

{textwrap.indent(printable(summary["sample"]), "    ")}

Trained on {short(summary["tokens"])} tokens in {duration(summary["seconds"])}, \
at {short(summary["tokens_per_second"])} tokens/s.
Best validation loss {summary["best_val_loss"]:.4f} at step {summary["best_step"]:,}, in {out / BEST}
{trend}

Next:
    llama-small generate {folder} --prompt {shlex.quote(_first_words(experiment.data))}
    tensorboard --logdir {folder}
    torchrun -m {experiment.settings.entry_point} --config {config} {change}"""


def _trend(events: list[dict[str, Any]], plan: Plan) -> str:
    """Compares the last quarter of the run with the one before it."""
    for name, label in [("val_loss", "Validation"), ("loss", "Training")]:
        curve = [(event["step"] / plan.steps, event[name]) for event in events if name in event]
        earlier = [loss for age, loss in curve if 0.5 <= age <= 0.75]
        later = [loss for age, loss in curve if age > 0.75]
        if earlier and later:
            fall = fmean(earlier) - fmean(later)
            if fall > NOTICEABLE_LOSS:
                return f"{label} loss was still falling, by {fall:.2f} in the last quarter: train longer."
            return f"{label} loss had stopped falling: try more data, a larger model or another --lr."
    return "The run was too short to say whether the loss was still falling."


def _first_words(data: Dataset) -> str:
    if data.size.examples:
        return "Your prompt"
    opening = data.tokenizer.decode(data.sample_prompt)
    return printable(" ".join(opening.split()[:3])).lstrip("-") or "The"
