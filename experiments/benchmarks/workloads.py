"""A workload is a model and a corpus. Both sides train on the same tokens and validate on the same rows."""

import json
import math
import sys
import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from timing import LLAMA_SMALL, TUNED_ALLOCATOR, Timed, timed

from llama_small.config.architecture import Architecture
from llama_small.config.fields import as_arguments
from llama_small.config.model_config import CONFIG_NAMES
from llama_small.config.plan import make_architecture
from llama_small.config.settings import Settings
from llama_small.data.text.corpus import Corpus, open_corpus

HUB_MODEL = "HuggingFaceTB/SmolLM2-135M"
WORKLOADS: dict[str, dict[str, Any]] = {
    "reference": {"preset": "tiny", "vocab_size": 32_000},
    "default": {"preset": "tiny", "vocab_size": 4096},
    "wide": {"preset": "small", "vocab_size": 8192},
    "base": {"preset": "base", "vocab_size": 32_000},
    "steady": {"dim": 96, "layers": 3, "heads": 3, "hidden_dim": 256, "vocab_size": 2048},
}


@dataclass(frozen=True)
class Trained:
    step_times: dict[int, float]  # seconds from process start to the end of each logged step
    validations: list[tuple[float, float]]  # such seconds, without earlier validations, and the loss
    tokens: int
    peak_bytes: int

    @property
    def seconds(self) -> float:
        return max(self.step_times.values())

    @property
    def val_loss(self) -> float:
        return self.validations[-1][1]

    @property
    def tokens_per_second(self) -> float:
        """In the median step after the first."""
        (_, *later), tokens = self.step_times, self.tokens / max(self.step_times)
        seconds = sorted(self.step_times[step] - self.step_times[step - 1] for step in later)
        return tokens / seconds[len(seconds) // 2]


@dataclass(frozen=True)
class Workload:
    name: str
    data: list[str]
    val_data: list[str]
    tokenizer: str | None  # for the workloads of 32,000 pieces

    def __str__(self) -> str:
        return (
            f"{self.name} workload (width {self.architecture.dim}, {self.architecture.vocab_size:,} tokens)"
        )

    @cached_property
    def values(self) -> dict[str, Any]:
        values = WORKLOADS[self.name] | {"data": self.data, "val_data": self.val_data, "val_bytes": "all"}
        if self.tokenizer and values.get("vocab_size") == 32_000:
            del values["vocab_size"]
            values["tokenizer"] = self.tokenizer
        return values

    @cached_property
    def corpus(self) -> Corpus:
        return open_corpus(Settings.of(**self.values).data)

    @cached_property
    def architecture(self) -> Architecture:
        return make_architecture(Settings.of(**self.values).model, self.corpus.tokenizer.vocab_size)

    def ours(
        self, command: list[str] | None = None, environment: dict[str, str] | None = None, **changes: Any
    ) -> Trained:
        flags = as_arguments(self.values | changes)
        with tempfile.TemporaryDirectory() as folder:
            result = timed(
                [*(command or [*LLAMA_SMALL, "train"]), *flags, "--out", folder, "--json"], environment
            )
            events = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
        step_times, validations, validating = {}, [], 0.0
        for event in events:
            seconds = event["time"] - result.started
            if "val_loss" in event:
                validations.append((step_times[event["step"]] - validating, event["val_loss"]))
                validating += seconds - step_times[event["step"]]
            else:
                step_times[event["step"]] = seconds
        return Trained(step_times, validations, result.output["tokens"], result.peak_bytes)

    def peer(
        self, tokens: int, batch_size: int, micro_batch_size: int, scores: int = 0, **job: Any
    ) -> Trained:
        """`scores` is how many times it is validated, the last at its end."""
        model = self.architecture
        steps = math.ceil(tokens / (batch_size * model.seq_len))
        job = {
            "config": {theirs: getattr(model, ours) for ours, theirs in CONFIG_NAMES.items()},
            "training": str(self.corpus.training[0].file),
            "validation": str(self.corpus.validation.file),
            "validated_steps": [steps * (n + 1) // scores for n in range(scores)],
            "token_type": self.corpus.validation.tokens.dtype.str,
            "steps": steps,
            "batch_size": batch_size,
            "micro_batch_size": micro_batch_size,
            "bf16": machine()["bf16"],
            "muon": False,
        } | job
        result = script("peer.py", json.dumps(job))
        step_times = {n: seconds - result.started for n, seconds in enumerate(result.output["step_times"], 1)}
        validations = [(step_times[int(step)], loss) for step, loss in result.output["val_losses"].items()]
        return Trained(step_times, validations, steps * batch_size * model.seq_len, result.peak_bytes)


@cache
def machine() -> dict[str, Any]:
    return dict(script("limit.py").output)


def script(name: str, *arguments: str) -> Timed:
    return timed([sys.executable, Path(__file__).with_name(name), *arguments], TUNED_ALLOCATOR)
