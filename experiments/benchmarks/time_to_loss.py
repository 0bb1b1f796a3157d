"""Seconds from process start to a tuned peer's final validation loss."""

import itertools
import math
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

from timing import report, torchrun
from workloads import Trained, Workload

PEERS = {
    "trainer": "transformers' Trainer",
    "muon": "transformers with Muon",
    "llama": "llama_small --recipe llama",
}
MICRO_BATCH_TOKENS = 2048
MOST_TRIES = 5
CLOSE_ENOUGH = 0.05  # as a share of the tokens


class Race(NamedTuple):
    peer_tokens: int
    # The peer runs with each pair of these, and its best run counts.
    batch_sizes: list[int]
    learning_rates: list[float]
    # These two only steer the search for our length.
    first_share: float  # of the peer's tokens
    loss_per_e_fold: float


SHORT_RACE = Race(2_000_000, [16], [2e-3], first_share=0.22, loss_per_e_fold=0.35)
RACES = {"steady": Race(12_000_000, [32], [8e-3], first_share=0.53, loss_per_e_fold=0.13)}


def time_to_loss(
    workload: Workload, race: Race, kind: str, seeds: int, cold: bool, plot: Path | None
) -> None:
    print(f"Time to loss, {workload}, against {PEERS[kind]}")
    settings = itertools.product(race.batch_sizes, race.learning_rates)
    runs = [_peer_run(workload, kind, race.peer_tokens, *one, scores=6 if plot else 1) for one in settings]
    peer = min(runs, key=lambda run: run.val_loss)
    report("its first step", f"{peer.step_times[1]:.1f} s")

    found = _shortest_runs(workload, race, peer.val_loss, seeds)
    if not found:
        report("ratio", f"not reached in {MOST_TRIES} tries")
        return
    ours = found[0]
    report("ratio", f"{peer.seconds / statistics.fmean(run.seconds for run in found):.1f}x sooner")
    launched = workload.ours(torchrun(), max_steps=2, val_bytes=8192, compile=True).step_times[1]
    report("our first step", f"{ours.step_times[1]:.1f} s, and {launched:.1f} s through torchrun")
    if cold:
        with tempfile.TemporaryDirectory() as empty:
            run = workload.ours(
                None, {"TORCHINDUCTOR_CACHE_DIR": empty}, max_tokens=ours.tokens, cache_dir=empty
            )
        _show("llama_small, cold caches", run)
        report("ratio, against the warm peer", f"{peer.seconds / run.seconds:.1f}x sooner")
    if plot:
        curve = workload.ours(max_tokens=ours.tokens, eval_every=math.ceil(max(ours.step_times) / 5))
        _draw(plot, str(workload), {PEERS[kind]: peer, "llama_small": curve})


def _peer_run(workload: Workload, kind: str, tokens: int, batch_size: int, lr: float, scores: int) -> Trained:
    """With 10% warmup and linear decay. A brief run comes first, to warm the compile cache."""
    seq_len = workload.architecture.seq_len

    def train(tokens: int, scores: int) -> Trained:
        if kind == "llama":
            schedule = {"scheduler": "linear", "warmup": "10%", "lr": lr, "batch_size": batch_size}
            interval = math.ceil(tokens / (batch_size * seq_len) / max(1, scores))
            return workload.ours(
                recipe="llama", **schedule, max_tokens=tokens, eval_every=interval, compile=True
            )
        micro_batch_size = min(batch_size, max(1, MICRO_BATCH_TOKENS // seq_len))
        optimizer = {"muon": True} if kind == "muon" else {"rates": {"lr": lr}}
        return workload.peer(tokens, batch_size, micro_batch_size, scores, **optimizer)

    train(2 * batch_size * seq_len, scores=0)
    run = train(tokens, scores)
    _show(f"batch {batch_size}" + ("" if kind == "muon" else f", rate {lr:g}"), run)
    return run


def _shortest_runs(workload: Workload, race: Race, target: float, seeds: int) -> list[Trained]:
    """One for each seed, whose mean loss reaches the target. The schedule makes each length a new run."""
    # This warms our compile cache.
    workload.ours(max_steps=6, val_bytes=8192, short_start=0.5, compile=True)
    passed: list[list[Trained]] = []
    tokens = race.first_share * race.peer_tokens
    for _ in range(MOST_TRIES):
        length = int(round(tokens, -4)) or 10_000
        runs = [workload.ours(max_tokens=length, seed=seed, eval_every=10**9) for seed in range(seeds)]
        for seed, run in enumerate(runs):
            _show(f"llama_small, seed {seed}", run)
        missing = (statistics.fmean(run.val_loss for run in runs) - target) / race.loss_per_e_fold
        if missing <= 0:
            passed.append(runs)
            if missing > -CLOSE_ENOUGH:
                break
        tokens = length * math.exp(missing + CLOSE_ENOUGH / 2)
    return min(passed, key=lambda runs: runs[0].tokens, default=[])


def _show(label: str, run: Trained) -> None:
    figures = f"loss {run.val_loss:.3f} in {run.seconds:.1f} s, {run.tokens / 1e6:.2f} M tokens"
    report(label, f"{figures}, {run.peak_bytes / 1e9:.2f} GB")


def _draw(path: Path, title: str, runs: dict[str, Trained]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for (label, run), colour in zip(runs.items(), ["tab:gray", "tab:blue"], strict=True):
        axes.plot(*zip(*run.validations, strict=True), "o-", color=colour, label=label)
    axes.axhline(next(iter(runs.values())).val_loss, color="tab:gray", linestyle=":")
    axes.set(title=title, xlabel="seconds from process start, without validation", ylabel="validation loss")
    axes.set_xlim(left=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)
