"""From settings to a finished run: corpus, plan, folder, model, and then the loop."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from llama_small.config.plan import Plan, make_architecture, make_plan, provisional_plan, token_budget
from llama_small.config.settings import Settings
from llama_small.console import say
from llama_small.data.batches import TrainingBatches, row_count
from llama_small.data.corpus import Corpus, open_corpus
from llama_small.errors import UserError
from llama_small.model.transformer import Llama
from llama_small.parallel.choice import check_layout, choose_layout
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import join_world, launched_size
from llama_small.tokenizer.training import DEFAULT_VOCAB_SIZE
from llama_small.training.cadence import Cadence
from llama_small.training.first_weights import first_weights
from llama_small.training.hardware import Hardware, choose_device, prepare_hardware
from llama_small.training.loop import fit
from llama_small.training.memory import choose_micro_batch
from llama_small.training.narration import describe_plan, describe_result
from llama_small.training.run import Run
from llama_small.training.run_folder import RunFolder, check_usable, default_folder
from llama_small.training.signals import StoppedError
from llama_small.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    folder: Path
    summary: dict[str, Any]
    description: str


def train(settings: Settings) -> Result:
    """Start, resume or just report the run that `settings` describe."""
    # Check whatever the flags alone decide before any long work.
    provisional = provisional_plan(settings, settings.data.vocab_size or DEFAULT_VOCAB_SIZE)
    execution, budget = settings.execution, token_budget(settings, provisional)
    check_layout(execution, provisional.architecture, launched_size())
    out = Path(settings.run.out).expanduser() if settings.run.out else None
    if out:
        check_usable(out)

    with join_world(choose_device(execution.device)) as world:
        hardware, layout = prepare_hardware(execution, world.device), choose_layout(execution, world)
        choose_micro_batch(provisional, replace(execution, micro_batch_size=None), hardware, layout)
        corpus = world.main_first(lambda: open_corpus(settings.data, budget))
        if world.on_main(lambda: corpus.fingerprints) != corpus.fingerprints:
            raise UserError(f"rank {world.rank} finds other data than rank 0. All nodes need the same files.")
        plan = _plan(settings, corpus)
        folder = RunFolder(out or default_folder(settings, plan, corpus), plan, corpus, settings.run.keep)
        try:
            summary = _train(settings, plan, corpus, folder, hardware, layout)
        except torch.OutOfMemoryError:
            raise UserError(
                "the device ran out of memory. Pass --recompute or a smaller --micro-batch-size."
            ) from None
        finally:
            folder.release()
        return Result(
            folder.path, summary, world.on_main(lambda: describe_result(summary, plan, corpus, folder.path))
        )


def _plan(settings: Settings, corpus: Corpus) -> Plan:
    seq_len = make_architecture(settings.model, corpus.tokenizer.vocab_size).seq_len
    for source, store in zip(corpus.sources, corpus.training, strict=True):
        if not row_count(len(store.tokens), seq_len):
            raise UserError(
                f"{source.name} has too little text: {len(store.tokens):,} tokens, where one row needs "
                f"{seq_len + 1:,}. Add text or lower --seq-len."
            )
    return make_plan(settings, corpus.tokenizer.vocab_size, corpus.tokens)


def _train(
    settings: Settings, plan: Plan, corpus: Corpus, folder: RunFolder, hardware: Hardware, layout: Layout
) -> dict[str, Any]:
    execution, world = settings.execution, layout.world
    rows = choose_micro_batch(plan, execution, hardware, layout)
    resolved = {"hardware": str(hardware), "processes": world.size, "micro_batch_size": rows}
    if summary := world.on_main(lambda: folder.claim(settings, resolved)):
        say(f"{folder.path} is already finished.")
        return summary
    say(describe_plan(plan, corpus, hardware, execution, world.size, rows, folder.path))

    model = Llama.from_weights(plan.architecture, first_weights(plan, corpus.pieces), plan.dropout)
    trainer = Trainer(model, plan, hardware, layout, rows, corpus.pieces, execution.recompute)
    sources = [store.tokens for store in corpus.training]
    batches = TrainingBatches(sources, corpus.shares, plan.architecture.seq_len, plan.batch_size, plan.seed)
    with closing(Run(trainer, corpus, folder)) as run:
        try:
            fit(trainer, batches, Cadence.of(plan, settings.run, len(corpus.validation.tokens)), run)
        except StoppedError as stop:
            stop.args = (
                f"after step {trainer.step:,}, in {folder.path}. The same command goes on from there.",
            )
            raise
        return run.finish()
