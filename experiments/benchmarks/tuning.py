"""Unpadded tokens per second in fine-tuning, on the same examples in the same steps."""

import json
import sys
import tempfile
from pathlib import Path

from timing import LLAMA_SMALL, report, timed
from workloads import HUB_MODEL, machine, script

from llama_small.config.fields import as_arguments

STEPS = 4  # The first is left out on both sides.


def fine_tuning(examples: str | None, peer_rows: list[int]) -> None:
    if not examples:
        sys.exit("--suite finetune needs --examples FILE")
    values = {"model": HUB_MODEL, "data": examples, "max_steps": STEPS, "val_documents": 4, "log_every": 1}
    steps = script("device_cases.py", "examples_of_steps", json.dumps({"values": values})).output
    tokens = sum(len(ids) for step in steps[1:] for ids, _ in step)
    for lora in (True, False):
        print(f"{'LoRA' if lora else 'Full'} fine-tuning of {HUB_MODEL}, over {tokens:,} tokens")
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "steps.json").write_text(json.dumps(steps))
            rates = []
            for rows in peer_rows:
                job = {"model": HUB_MODEL, "lora": lora, "rows": rows, "steps": f"{folder}/steps.json"}
                peer = script("tuning_peer.py", json.dumps(job | {"bf16": machine()["bf16"]}))
                rates.append(tokens / (peer.output[-1] - peer.output[0]))
                report(
                    f"transformers, {rows} a pass",
                    f"{rates[-1]:,.0f} tokens/s, {peer.peak_bytes / 1e9:.2f} GB",
                )
            flags = as_arguments(values | {"lora": lora, "compile": True, "out": f"{folder}/run"})
            ours = timed([*LLAMA_SMALL, "finetune", *flags, "--json"])
            events = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
            times = [event["time"] for event in events if "loss" in event]
        rate = tokens / (times[-1] - times[0])
        report("llama_small", f"{rate:,.0f} tokens/s, {ours.peak_bytes / 1e9:.2f} GB")
        report("ratio", f"{rate / max(rates):.2f}x")
