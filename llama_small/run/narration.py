"""The plan before a run and the summary after it."""

import shlex
import textwrap
from pathlib import Path
from statistics import fmean
from typing import Any

from llama_small.config.own_code import is_own_code, short_reference
from llama_small.config.plan import Plan
from llama_small.console import duration, printable, short
from llama_small.data.dataset import Dataset
from llama_small.execution.hardware import Hardware
from llama_small.file_names import BEST, CONFIG_FILE, METRICS_FILE
from llama_small.run.metrics import read_events
from llama_small.training.experiment import Experiment
from llama_small.training.sampled_softmax import candidate_count

NOTICEABLE_LOSS = 0.01


def describe_plan(
    experiment: Experiment, hardware: Hardware, ranks: int, micro_batch_size: int, out: Path
) -> str:
    plan = experiment.plan
    data = experiment.data
    model = experiment.architecture
    unit = "examples" if plan.example_tokens else "sequences"
    lines = {
        "model": [
            f"{short(model.parameters)} parameters: {model.layers} layers, width {model.dim}, "
            f"context {model.context}, a vocabulary of {model.vocab_size:,}",
            *_describe_changes(experiment),
        ],
        "from": _describe_base(experiment),
        "data": data.describe(plan),
        "length": [
            f"{plan.steps:,} steps of {plan.batch_size} {unit}: "
            f"{short(plan.tokens)} tokens, {plan.tokens / data.size.tokens:.2f} epochs"
        ],
        "recipe": _describe_recipe(experiment),
        "device": [f"{hardware}, micro-batches of {micro_batch_size}{_describe_layout(experiment, ranks)}"],
        "folder": [str(out)],
    }
    indent = "\n" + " " * 10
    return "\n".join(f"{title:<10}{indent.join(texts)}" for title, texts in lines.items() if texts)


def _describe_changes(experiment: Experiment) -> list[str]:
    lines = []
    if "variant" in experiment.changes:
        lines.append(f"before the variant {experiment.changes['variant']} changes it")
    if "model_source" in experiment.changes:
        lines.append("before the edit to model/, which makes it no plain LLaMA")
    return lines


def _describe_base(experiment: Experiment) -> list[str]:
    base = experiment.base
    if not base:
        return []
    lines = [base.name]
    if lora := experiment.plan.lora:
        lines[0] += f", with LoRA of rank {lora.rank} on {' '.join(lora.targets)}"
    if (seq_len := experiment.architecture.seq_len) > base.architecture.context:
        lines.append(
            f"Sequences of up to {seq_len:,} tokens pass the {base.architecture.context:,} that it was "
            "trained on: it has to learn the later positions too."
        )
    return lines


def _describe_recipe(experiment: Experiment) -> list[str]:
    plan = experiment.plan
    loss = f"{short_reference(plan.loss)} loss"
    if plan.loss == "sampled":
        loss = f"softmax sampled over {candidate_count(plan, 0):,} tokens"
    name = "" if experiment.base else f"{plan.recipe}: "
    lines = [
        f"{name}{short_reference(plan.optimizer)}, learning rate {plan.lr:g}, "
        f"{short_reference(plan.scheduler)}, {plan.warmup_steps:,} warmup steps, {loss}"
    ]
    if is_own_code(plan.optimizer):
        lines.append(
            "The optimizer has its own defaults: --weight-decay, --beta1 and --beta2 don't reach it."
        )
    return lines


def _describe_layout(experiment: Experiment, ranks: int) -> str:
    execution = experiment.settings.execution
    layout = "FSDP2" if execution.fsdp else "data parallel"
    if execution.tensor_parallel > 1:
        layout = (
            f"{execution.tensor_parallel} tensor parallel x {ranks // execution.tensor_parallel} {layout}"
        )
    return f"; {ranks} processes, {layout}" if ranks > 1 else ""


def describe_result(summary: dict[str, Any], experiment: Experiment, out: Path) -> str:
    plan = experiment.plan
    if summary["final_val_loss"] > summary["best_val_loss"] + NOTICEABLE_LOSS:
        trend = (
            f"Validation loss rose after that, to {summary['final_val_loss']:.4f}: the model is overfitting."
        )
        change = "--dropout 0.1" if plan.dropout < 0.1 else f"--max-steps {summary['best_step']}"
    else:
        trend = _trend(out / METRICS_FILE, plan)
        change = f"--max-tokens {3 * plan.tokens}"
    if (start := summary.get("first_val_loss")) is not None:
        verdict = "That is no better than" if summary["best_val_loss"] >= start else "That is down from"
        trend = f"{verdict} the {start:.4f} before training. {trend}"
    generate = ["llama-small", "generate", str(out), "--prompt", _first_words(experiment.data)]
    if is_own_code(plan.variant):
        generate[3:3] = ["--variant", experiment.settings.model.variant]
    return printable(f"""
Sample from the last step:

{textwrap.indent(summary["sample"], "    ")}

Trained on {short(summary["tokens"])} tokens in {duration(summary["seconds"])}, \
at {short(summary["tokens_per_second"])} tokens/s.
Best validation loss {summary["best_val_loss"]:.4f} at step {summary["best_step"]:,}, in {out / BEST}
{trend}

Next:
    {shlex.join(generate)}
    tensorboard --logdir {shlex.quote(str(out))}
    torchrun -m {experiment.settings.entry_point} --config {shlex.quote(str(out / CONFIG_FILE))} {change}""")


def _trend(metrics_file: Path, plan: Plan) -> str:
    """Compares the last quarter of the run with the one before it."""
    for name, label in [("val_loss", "Validation"), ("loss", "Training")]:
        curve = [
            (event["step"] / plan.steps, event[name]) for event in read_events(metrics_file) if name in event
        ]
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
