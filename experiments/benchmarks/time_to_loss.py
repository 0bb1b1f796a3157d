"""Seconds from process start to the peer's final validation loss."""

import math
import tempfile
from pathlib import Path

from timing import report, torchrun
from workloads import Trained, Workload

PEER_BATCH_TOKENS = 2048
MOST_TRIES, CLOSE_ENOUGH = 5, 0.02
LOSS_PER_E_FOLD = 0.35  # only steers the search


def time_to_loss(workload: Workload, peer_tokens: int, muon: bool, cold: bool, plot: Path | None) -> None:
    name = "transformers with Muon" if muon else "transformers' Trainer"
    print(f"Time to loss, {workload}, against {name}")
    rows = max(1, PEER_BATCH_TOKENS // workload.architecture.seq_len)
    first_try = workload.peer(2 * PEER_BATCH_TOKENS, rows, rows, muon=muon)  # This warms its compile cache.
    peer = workload.peer(peer_tokens, rows, rows, scores=6 if plot else 1, muon=muon)
    _show(name, peer)
    report(
        "its first step", f"{peer.step_times[1]:.1f} s, and {first_try.step_times[1]:.1f} s on its first try"
    )

    ours = _shortest_run(workload, peer.val_loss, peer_tokens * (0.5 if muon else 0.26))
    if ours is None:
        report("ratio", f"not reached in {MOST_TRIES} tries")
        return
    report("ratio", f"{peer.seconds / ours.seconds:.1f}x sooner")
    launched = workload.ours(torchrun(), max_steps=2, val_bytes=8192).step_times[1]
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
        _draw(plot, str(workload), {name: peer, "llama_small": curve})


def _shortest_run(workload: Workload, target: float, tokens: float) -> Trained | None:
    """The schedule depends on the budget, so each budget takes a whole run."""
    workload.ours(max_steps=6, val_bytes=8192)  # This warms our compile cache.
    passed: list[Trained] = []
    previous, slope = None, LOSS_PER_E_FOLD
    for _ in range(MOST_TRIES):
        run = workload.ours(max_tokens=int(round(tokens, -4)) or 10_000)
        _show("llama_small", run)
        if run.val_loss <= target:
            passed.append(run)
            if run.val_loss > target - CLOSE_ENOUGH:
                break
        if previous and previous.tokens != run.tokens:
            slope = max(slope, (previous.val_loss - run.val_loss) / math.log(run.tokens / previous.tokens))
        previous, tokens = run, run.tokens * math.exp((run.val_loss - target + CLOSE_ENOUGH / 2) / slope)
    return min(passed, key=lambda run: run.tokens, default=None)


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
