"""Unpadded tokens per second in fine-tuning, on the same examples in the same steps."""

import json
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from timing import LLAMA_SMALL, Timed, report, timed
from workloads import HUB_MODEL, machine, script

from llama_small.config.fields import as_arguments

STEPS = 6
WARMING_STEPS = 2  # They compile, so the rates leave them out on both sides.


class Tuned(NamedTuple):
    rate: float  # tokens per second
    seconds: float  # from process start to the end of the last step


def fine_tuning(examples: str | None, peer_rows: list[int]) -> None:
    if not examples:
        sys.exit("--suite finetune needs --examples FILE")
    values = {"model": HUB_MODEL, "data": examples, "max_steps": STEPS, "val_documents": 4, "log_every": 1}
    steps = script("device_cases.py", "examples_of_steps", json.dumps({"values": values})).output
    tokens = sum(len(ids) for step in steps[WARMING_STEPS:] for ids, _ in step)

    def shown(label: str, run: Timed, step_times: list[float]) -> Tuned:
        rate = tokens / (step_times[-1] - step_times[WARMING_STEPS - 1])
        seconds = step_times[-1] - run.started
        report(
            label, f"{rate:,.0f} tokens/s, {seconds:.0f} s from process start, {run.peak_bytes / 1e9:.2f} GB"
        )
        return Tuned(rate, seconds)

    for lora in (True, False):
        print(f"{'LoRA' if lora else 'Full'} fine-tuning of {HUB_MODEL}, over {tokens:,} tokens")
        peers, ours = [], []
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "steps.json").write_text(json.dumps(steps))
            job = {
                "model": HUB_MODEL,
                "lora": lora,
                "steps": f"{folder}/steps.json",
                "bf16": machine()["bf16"],
            }
            for mode, compiles in [("eager", False), ("compiled", True)]:
                for rows in peer_rows:
                    peer = script("tuning_peer.py", json.dumps(job | {"rows": rows, "compile": compiles}))
                    peers.append(shown(f"transformers, {mode}, {rows} a pass", peer, peer.output))
                flags = as_arguments(values | {"lora": lora, "compile": compiles, "out": f"{folder}/{mode}"})
                run = timed([*LLAMA_SMALL, "finetune", *flags, "--json"])
                events = map(json.loads, Path(folder, mode, "metrics.jsonl").read_text().splitlines())
                times = [event["time"] for event in events if "loss" in event]
                ours.append(shown(f"llama_small, {mode}", run, times))
        faster = max(one.rate for one in ours) / max(one.rate for one in peers)
        sooner = min(one.seconds for one in peers) / min(one.seconds for one in ours)
        report(
            "ratio, each side at its best", f"{faster:.2f}x the rate, and {sooner:.2f}x sooner from the start"
        )
