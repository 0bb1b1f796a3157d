"""Tokens per second with the same arithmetic on both sides: AdamW and the exact loss."""

from timing import report
from workloads import Trained, Workload, machine


def throughput(workload: Workload, batch_size: int | None, peer_tokens_per_pass: list[int]) -> None:
    model, on_gpu = workload.architecture, machine()["gpu"]
    batch_size = batch_size or (65_536 if on_gpu else 16_384) // model.seq_len
    steps, limit = 30 if on_gpu else 4, machine()["flops"] / model.training_flops()
    print(f"Throughput, {workload}, batch {batch_size}; the limit is {limit:,.0f} tokens/s")

    def show(label: str, run: Trained) -> float:
        rate = run.tokens_per_second
        report(label, f"{rate:,.0f} tokens/s, {rate / limit:.0%} of the limit, {run.peak_bytes / 1e9:.2f} GB")
        return rate

    peer_rates = []
    for tokens in peer_tokens_per_pass or ([32_768] if on_gpu else [1024, 2048]):
        rows = min(batch_size, max(1, tokens // model.seq_len))
        peer = workload.peer(steps * batch_size * model.seq_len, batch_size, rows)
        peer_rates.append(show(f"transformers, {rows} sequences at once", peer))
    # A run of so few steps wouldn't be compiled by default.
    brief = {"max_steps": steps, "log_every": 1, "val_bytes": 8192, "compile": True}
    ours = workload.ours(recipe="llama", batch_size=batch_size, **brief)
    report("ratio", f"{show('llama_small --recipe llama', ours) / max(peer_rates):.2f}x")
