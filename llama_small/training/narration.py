"""The plan before a run and the summary after it."""

import shlex
import textwrap
from pathlib import Path
from statistics import fmean
from typing import Any

from llama_small.config.plan import Plan
from llama_small.config.settings import ExecutionSettings
from llama_small.console import duration, printable, short
from llama_small.data.corpus import Corpus
from llama_small.training.hardware import Hardware
from llama_small.training.metrics import read_events

NOTICEABLE_LOSS = 0.01


def describe_plan(
    plan: Plan,
    corpus: Corpus,
    hardware: Hardware,
    execution: ExecutionSettings,
    ranks: int,
    rows: int,
    out: Path,
) -> str:
    model, chunk = plan.architecture, corpus.validation_chunk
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
        f"context {model.seq_len}, {model.vocab_size:,} pieces",
        f"data      {short(corpus.tokens)} tokens; validation on {short(len(corpus.validation.tokens))}"
        f"{', held out' * chunk.is_held_out}",
    ]
    if len(corpus.sources) > 1:
        for source, store in zip(corpus.sources, corpus.training, strict=True):
            repeats = source.share * plan.tokens / len(store.tokens)
            lines.append(
                f"          {source.share:.0%} from {source.name}, which is read {repeats:.2f} times"
            )
    lines += [
        f"length    {plan.steps:,} steps of {plan.batch_size} rows: {short(plan.tokens)} tokens, "
        f"{plan.tokens / corpus.tokens:.2f} epochs",
        f"recipe    {plan.recipe}: rate {plan.lr:g}, {plan.scheduler}, "
        f"{plan.warmup_steps:,} warmup steps, {loss}",
        f"device    {hardware}, {rows} rows a pass" + f"; {ranks} processes, {layout}" * (ranks > 1),
        f"folder    {out}",
    ]
    return "\n".join(lines)


def describe_result(summary: dict[str, Any], plan: Plan, corpus: Corpus, out: Path) -> str:
    folder, config = shlex.quote(str(out)), shlex.quote(str(out / "config.json"))
    overfits = summary["final_val_loss"] > summary["best_val_loss"] + NOTICEABLE_LOSS
    change = "--dropout 0.1" if overfits and plan.dropout < 0.1 else f"--max-tokens {3 * plan.tokens}"
    if overfits and plan.dropout >= 0.1:
        change = f"--max-steps {summary['best_step']}"
    trend = (
        f"Validation loss rose after that, to {summary['final_val_loss']:.4f}: the model is overfitting."
        if overfits
        else _trend(read_events(out / "metrics.jsonl"), plan)
    )
    return f"""
Sample from the last step:

{textwrap.indent(printable(summary["sample"]), "    ")}

Trained on {short(summary["tokens"])} tokens in {duration(summary["seconds"])}, \
at {short(summary["tokens_per_second"])} tokens/s.
Best validation loss {summary["best_val_loss"]:.4f} at step {summary["best_step"]:,}, in {out / "best"}
{trend}

Next:
    llama-small generate {folder} --prompt {shlex.quote(_first_words(corpus))}
    tensorboard --logdir {folder}
    torchrun -m llama_small.train --config {config} {change}"""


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
            return f"{label} loss had stopped falling: try more data, a larger --preset or another --lr."
    return "The run was too short to say whether the loss was still falling."


def _first_words(corpus: Corpus) -> str:
    opening = corpus.tokenizer.decode(corpus.sample_prompt)
    return printable(" ".join(opening.split()[:3])).lstrip("-") or "The"
