"""The plan before a run and the summary after it."""

import shlex
import textwrap
from pathlib import Path
from typing import Any

from llama_small.config.fields import as_arguments
from llama_small.config.own_code import is_own_code, short_reference
from llama_small.console import duration, printable, short
from llama_small.data.dataset import Dataset
from llama_small.execution.hardware import Hardware
from llama_small.file_names import BEST
from llama_small.training.experiment import Experiment
from llama_small.training.sampled_softmax import candidate_count
from llama_small.training.time_budget import most_useful_epochs

NOTICEABLE_LOSS = 0.01
FINER_SETTINGS = ("beta1", "beta2", "weight_decay", "clip", "short_start", "dropout", "input_noise")


def describe_plan(
    experiment: Experiment, hardware: Hardware, ranks: int, micro_batch_size: int, out: Path
) -> str:
    plan = experiment.plan
    data = experiment.data
    model = experiment.architecture
    unit = "examples" if plan.example_tokens else "sequences"
    sequences = min(micro_batch_size, plan.batch_size)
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
        "device": [f"{hardware}, micro-batches of {sequences}{_describe_layout(experiment, ranks)}"],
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
    lines = []
    if extended := experiment.request.extended:
        lines.append(f"step {extended.steps:,} of {extended.folder}, with a new warmup")
    base = experiment.base
    if not base:
        return lines
    lines.append(base.name)
    if lora := experiment.plan.lora:
        lines[-1] += f", with LoRA of rank {lora.rank} on {' '.join(lora.targets)}"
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
    values = {name: getattr(plan, name) for name in FINER_SETTINGS if getattr(plan, name)}
    lines.append(" ".join(as_arguments(values)))
    return list(filter(None, lines))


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
    folder = shlex.quote(str(out))
    trend, change = _advice(summary, experiment, folder)
    if (start := summary.get("first_val_loss")) is not None:
        verdict = "That is no better than" if summary["best_val_loss"] >= start else "That is down from"
        trend = f"{verdict} the {start:.4f} that it began with. {trend}"
    command = "finetune" if experiment.settings.tuning else "train"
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
    tensorboard --logdir {folder}
    llama-small {command} {change}""")


def _advice(summary: dict[str, Any], experiment: Experiment, folder: str) -> tuple[str, str]:
    """What the run suggests, and the flags of a next run."""
    plan = experiment.plan
    epochs = plan.tokens / experiment.data.size.tokens
    longer = f"--extend {folder} --max-tokens {2 * plan.tokens}"
    with_dropout = f"--config {folder} --dropout {min(0.5, plan.dropout + 0.1):.2g}"
    if summary["final_val_loss"] > summary["best_val_loss"] + NOTICEABLE_LOSS:
        rose = f"Validation loss rose after that, to {summary['final_val_loss']:.4f}"
        if summary["best_step"] == plan.first_step or epochs <= 1:
            cause = "the learning rate may be too high for so few steps"
            return f"{rose}: {cause}.", f"--config {folder} --lr {plan.lr / 3:.2g}"
        shorter = f"--config {folder} --max-tokens {summary['best_step'] * plan.batch_tokens}"
        return f"{rose}: the model is overfitting.", with_dropout if plan.dropout < 0.1 else shorter
    # The curve can't tell whether more would help: a decaying learning rate makes every loss fall at the end.
    if epochs < 1:
        return f"It has seen {epochs:.0%} of the data. A longer run usually does better.", longer
    seen = f"It has seen the data {epochs:.1f} times."
    if epochs >= most_useful_epochs(experiment):
        return f"{seen} More data would help more than a longer run.", with_dropout
    return f"{seen} A longer run may do better, or may overfit.", longer


def _first_words(data: Dataset) -> str:
    if data.size.examples:
        return "Your prompt"
    opening = data.tokenizer.decode(data.sample_prompt)
    return printable(" ".join(opening.split()[:3])).lstrip("-") or "The"
