"""What `--time` and `--extend` give: the wall time, and the model against other ways to spend that time."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from timing import LLAMA_SMALL, report, timed
from workloads import WORKLOADS, Workload

from llama_small.config.fields import as_arguments
from llama_small.training.scaling_law import LADDER


class Result(NamedTuple):
    seconds: float  # of the whole command
    bits_per_byte: float
    tokens: int
    shape: str

    def __str__(self) -> str:
        figures = f"{self.bits_per_byte:.4f} bits per byte in {self.seconds:.0f} s"
        return f"{figures}, {self.tokens / 1e6:.2f} M tokens, {self.shape}"


def time_budget(workload: Workload, minutes: list[float], by_hand: list[str], against_tiny: bool) -> None:
    """`by_hand` has shapes as WIDTH:VOCABULARY, and each takes its depth and heads from the ladder."""
    for budget in minutes:
        print(f"--time {budget:g}m, with empty caches")
        chosen = _with_empty_caches(workload, time=f"{budget:g}m")
        report("its choice", str(chosen))
        report("share of the time", f"{chosen.seconds / (60 * budget):.0%}")

        others = []
        for shape in by_hand:
            dim, vocab_size = map(int, shape.split(":"))
            rung = min(LADDER, key=lambda rung: abs(rung.dim - dim))._replace(vocab_size=vocab_size)
            others.append(_with_empty_caches(workload, **rung._asdict(), time=f"{budget:g}m"))
            report("by hand", str(others[-1]))
        if others:
            best = min(other.bits_per_byte for other in others)
            report("against the best by hand", f"{chosen.bits_per_byte / best - 1:+.1%}")
        if against_tiny:
            tiny = _with_empty_caches(workload, **WORKLOADS["default"], time=f"{2 * budget:g}m")
            report("tiny, with twice the time", str(tiny))


def extension(workload: Workload, tokens: int) -> None:
    print(f"Doubling a run of {tokens:,} tokens, {workload}")
    values = workload.values | {"eval_every": 10**9, "compile": True}
    with tempfile.TemporaryDirectory() as folder:
        _train(Path(folder, "warm"), values | {"max_steps": 6, "short_start": 0.5, "val_bytes": 8192})
        first = _train(Path(folder, "first"), values | {"max_tokens": tokens})
        anew = _train(Path(folder, "anew"), values | {"max_tokens": 2 * tokens})
        longer = {"extend": Path(folder, "first"), "max_tokens": 2 * tokens, "compile": True}
        extended = _train(Path(folder, "extended"), longer | {"eval_every": 10**9})
    for label, run in [("the first run", first), ("starting over", anew), ("--extend", extended)]:
        report(label, str(run))
    gain = (first.bits_per_byte - extended.bits_per_byte) / (first.bits_per_byte - anew.bits_per_byte)
    report(
        "against starting over",
        f"{gain:.0%} of the gain in {extended.seconds / anew.seconds:.0%} of the time",
    )


def _with_empty_caches(workload: Workload, **values: Any) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        values |= {"data": workload.data, "val_data": workload.val_data, "cache_dir": Path(folder, "tokens")}
        return _train(Path(folder, "run"), values, {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/compiled"})


def _train(out: Path, values: dict[str, Any], environment: dict[str, str] | None = None) -> Result:
    run = timed([*LLAMA_SMALL, "train", *as_arguments(values), "--out", out, "--json"], environment)
    events = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    bits_per_byte = min(event["val_bits_per_byte"] for event in events if "val_loss" in event)
    model = json.loads((out / "best/config.json").read_text())
    shape = f"width {model['hidden_size']}, vocabulary {model['vocab_size']}"
    return Result(run.seconds, bits_per_byte, run.output["tokens"], shape)
