"""A stored model's exact scores on files: all of their text, or the responses of their examples."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch

from llama_small.config.data_settings import DataSettings
from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.generation_settings import ScoringSettings
from llama_small.console import Progress, say
from llama_small.data.batches import sequences_in_order
from llama_small.data.examples.selected import Selected, all_examples, fitting, with_template
from llama_small.data.text.chunks import chunks, encode, spans
from llama_small.data.text.survey import BYTES_PER_TOKEN
from llama_small.errors import UserError
from llama_small.evaluation.likelihood import Likelihood, Sums, score_batches
from llama_small.evaluation.scorer import MICRO_BATCH_TOKENS, cast_products, not_finite
from llama_small.execution.hardware import choose_device, prepare_hardware
from llama_small.execution.memory import out_of_memory_named
from llama_small.execution.objective import Objective
from llama_small.model_io.stored_model import StoredModel
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.reading.conversations import holds_examples
from llama_small.reading.documents import Reader
from llama_small.reading.sources import Source, joined, sources_to_score
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.loading import as_json

LONGEST_SCORED_SEQUENCE = 2048
# With less work than this, compiling takes longer than it saves.
FLOP_WORTH_COMPILING = {"cpu": 5e13, "mps": math.inf, "cuda": 3e16}
PROGRESS_TOKENS = 2048


@dataclass(frozen=True)
class Scores(Likelihood):
    tokens: int  # that were scored


@dataclass(frozen=True)
class ScoresByPath(Scores):
    """Of several paths together."""

    paths: dict[str, dict[str, Any]]


def score_files(
    stored: StoredModel, data: DataSettings, execution: ExecutionSettings, scoring: ScoringSettings
) -> Scores:
    sources = sources_to_score(data)
    shape = stored.architecture
    device = torch.device(choose_device(execution.device))
    seq_len = scoring.seq_len or min(shape.context, LONGEST_SCORED_SEQUENCE)
    flop = 2 * shape.parameters * joined(sources).size / BYTES_PER_TOKEN
    if execution.compile is None:
        execution = replace(execution, compile=flop > FLOP_WORTH_COMPILING[device.type])
    hardware = prepare_hardware(execution, device)
    sequences = MICRO_BATCH_TOKENS[device.type] * 2 // hardware.dtype.itemsize // seq_len
    micro_batch_tokens = (execution.micro_batch_size or max(1, sequences)) * seq_len
    layout = Layout(World(device))

    @cache
    def objective(is_packed: bool) -> torch.nn.Module:
        # As in validation: the blocks' and the head's products in the lower precision, all else in fp32.
        model = stored.model()
        cast_products(model, hardware.dtype if stored.is_plain else torch.float32)
        return Objective(model, hardware, layout, is_packed=is_packed, is_plain=stored.is_plain).prepared()

    # Examples are read first, so that a fault in the last path doesn't wait for the scoring of the others.
    examples = {source.label: _examples(stored, source, scoring) for source in sources}
    totals = {}
    for source in sources:
        text_bytes: list[int] = []  # Text is counted as it streams by.
        if selected := examples[source.label]:
            text_bytes.append(selected.response_bytes)
            batches = selected.batches()
        else:
            blocks = _token_blocks(source, stored.tokenizer, text_bytes)
            batches = sequences_in_order(blocks, seq_len, micro_batch_tokens)
        with out_of_memory_named("Pass a smaller --micro-batch-size or --seq-len."):
            sums = score_batches(objective(bool(selected)), batches, micro_batch_tokens, hardware, layout)
        if not math.isfinite(sums.nats):
            raise not_finite(stored.name, hardware.dtype)
        if not sums.targets or not sum(text_bytes):
            raise UserError(f"{source.name} has no text to score.")
        totals[source.label] = sums, sum(text_bytes)
    whole = _scores(list(totals.values()))
    if len(totals) == 1:
        return whole
    return ScoresByPath(**vars(whole), paths={path: vars(_scores([one])) for path, one in totals.items()})


def _scores(totals: list[tuple[Sums, int]]) -> Scores:
    """From the sums and the bytes of each path."""
    whole = sum((sums for sums, _ in totals), Sums(0, 0, 0))
    return Scores(**vars(whole.likelihood(sum(size for _, size in totals))), tokens=whole.targets)


def _token_blocks(source: Source, tokenizer: Tokenizer, text_bytes: list[int]) -> Iterator[np.ndarray]:
    if not tokenizer.opening:  # The first token needs one before it.
        yield np.array([tokenizer.bos_id])
    settings = source.settings
    with closing(Progress("Scoring", source.size, unit="B")) as progress:
        reads: list[int] = []
        reader = Reader(
            source.files,
            settings,
            settings.max_documents,
            on_read=reads.append,
            fault_in=tokenizer.fault_finder(),
        )
        for chunk in chunks([spans(reader.in_bulk(), tokenizer)], reader.tally, settings.chunk_size):
            text_bytes.append(sum(len(span.text.encode()) for span in chunk.spans))
            ids = encode(chunk.spans, tokenizer)
            read = sum(reads)
            reads.clear()
            # A chunk is read in a moment and scored over minutes.
            parts = len(ids) // PROGRESS_TOKENS + 1
            for block in np.array_split(ids, parts):
                yield block
                progress.advance(read // parts)
    if reader.tally.bad:
        say(f"Skipped {reader.tally.bad:,} bad records")


def _examples(stored: StoredModel, source: Source, scoring: ScoringSettings) -> Selected | None:
    """None for plain text."""
    if not any(holds_examples(file, source.settings, scoring.fields) for file in source.files):
        return None
    tokenizer = with_template(as_json(stored.tokenizer), source, scoring.fields)
    examples = all_examples(source, tokenizer, scoring.fields, source.settings.max_documents)
    # The limit is not the model's context, so that a base and its fine-tune are scored on the same examples.
    return fitting(examples, scoring.seq_len, scoring.max_dropped, "given")
