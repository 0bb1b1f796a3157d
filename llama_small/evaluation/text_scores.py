"""A stored model's exact scores on files: all of their text, or the responses of their examples."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch

from llama_small.config.data_settings import DataSettings
from llama_small.config.generation_settings import ScoringSettings
from llama_small.config.settings import ExecutionSettings
from llama_small.config.tuning_settings import TuningSettings
from llama_small.console import Progress, say
from llama_small.data.batches import Batch, rows_in_order
from llama_small.data.examples.example_set import all_examples, fitting, with_template
from llama_small.data.text.chunks import chunks, encode, spans
from llama_small.data.text.corpus import BYTES_PER_TOKEN
from llama_small.errors import UserError
from llama_small.evaluation.likelihood import Likelihood, score_batches
from llama_small.execution.hardware import choose_device, prepare_hardware
from llama_small.execution.objective import build_objective
from llama_small.model.llama import Llama
from llama_small.model_io.stored_model import StoredModel
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.reading.conversations import holds_examples
from llama_small.reading.documents import Reader
from llama_small.reading.sources import Source, source_to_score
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.loading import as_json

LONGEST_SCORED_ROW = 2048
# In bf16. In fp32, half as many fill the same caches.
PASS_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 1 << 15}
# With less work than this, compiling takes longer than it saves.
FLOP_WORTH_COMPILING = {"cpu": 5e13, "mps": 0, "cuda": 3e16}
PROGRESS_TOKENS = 2048


@dataclass(frozen=True)
class Scores(Likelihood):
    tokens: int  # that were scored


def score_files(
    stored: StoredModel, data: DataSettings, execution: ExecutionSettings, scoring: ScoringSettings
) -> Scores:
    source = source_to_score(data)
    shape = stored.architecture
    device = torch.device(choose_device(execution.device))
    seq_len = scoring.seq_len or min(shape.context, LONGEST_SCORED_ROW)
    flop = 2 * shape.parameters * source.size / BYTES_PER_TOKEN
    is_long = flop > FLOP_WORTH_COMPILING[device.type]
    hardware = prepare_hardware(replace(execution, compile=execution.compile and is_long), device)
    rows = PASS_TOKENS[device.type] * 2 // hardware.dtype.itemsize // seq_len
    pass_tokens = (execution.micro_batch_size or max(1, rows)) * seq_len

    text_bytes: list[int] = []
    if is_packed := holds_examples(source.files[0], data, scoring.fields):
        batches = _example_batches(stored, source, scoring, text_bytes)
    else:
        batches = rows_in_order(_token_blocks(source, stored.tokenizer, text_bytes), seq_len, pass_tokens)
    # As in training's validation: the blocks' and the head's products in the lower precision, all else fp32.
    weights = {
        name: weight.to(hardware.dtype if weight.ndim == 2 and "embed" not in name else torch.float32)
        for name, weight in stored.weights().items()
    }
    layout = Layout(World(device))
    objective = build_objective(Llama.from_weights(shape, weights), hardware, layout, is_packed=is_packed)
    sums = score_batches(objective, batches, pass_tokens, hardware, layout)
    if not sums.targets or not sum(text_bytes):
        raise UserError(f"{source.name} has no text to score.")
    return Scores(**vars(sums.likelihood(sum(text_bytes))), tokens=sums.targets)


def _token_blocks(source: Source, tokenizer: Tokenizer, text_bytes: list[int]) -> Iterator[np.ndarray]:
    if not tokenizer.opening:  # The first token needs one before it.
        yield np.array([tokenizer.bos_id])
    settings = source.settings
    with closing(Progress("Scoring", source.size, unit="B")) as progress:
        reads: list[int] = []
        reader = Reader(source.files, settings, settings.max_documents, on_read=reads.append)
        for chunk in chunks([spans(reader, tokenizer)], reader.tally, settings.chunk_size):
            text_bytes.append(sum(len(span.text.encode()) for span in chunk.spans))
            ids, read = encode(chunk.spans, tokenizer), sum(reads)
            reads.clear()
            # A chunk is read in a moment and scored over minutes.
            for block in np.array_split(ids, parts := len(ids) // PROGRESS_TOKENS + 1):
                yield block
                progress.advance(read // parts)
    if reader.tally.bad:
        say(f"Skipped {reader.tally.bad:,} bad records")


def _example_batches(
    stored: StoredModel, source: Source, scoring: ScoringSettings, text_bytes: list[int]
) -> Iterator[Batch]:
    prompt_field, response_field = scoring.fields or (None, None)
    tuning = TuningSettings(stored.name, prompt_field=prompt_field, response_field=response_field)
    tokenizer = with_template(as_json(stored.tokenizer), source, tuning)
    examples = all_examples(source, tokenizer, tuning, source.settings.max_documents)
    # The limit is not the model's context, so that a base and its fine-tune are scored on the same examples.
    examples = fitting(examples, scoring.seq_len, scoring.max_dropped, "given")
    text_bytes.append(int(examples.facts["response_bytes"].sum()))
    return examples.batches()
