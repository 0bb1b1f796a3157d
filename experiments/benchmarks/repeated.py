"""What default flags make of a small corpus, which they train on many times."""

import json
import math
import sys
import tempfile
from pathlib import Path

from timing import LLAMA_SMALL, report, timed

TRAINING_SHARE = 0.9


def repeated(data: list[str]) -> None:
    if len(data) != 1:
        sys.exit("--suite repeated needs --data FILE: one text file, such as Tiny Shakespeare")
    text = Path(data[0]).read_text("utf-8")
    cut = int(TRAINING_SHARE * len(text))
    print(f"Default flags on the first {cut:,} characters of {Path(data[0]).name}, validated on the rest")
    with tempfile.TemporaryDirectory() as folder:
        training, validation, out = (Path(folder, name) for name in ("first.txt", "last.txt", "run"))
        training.write_text(text[:cut], "utf-8")
        validation.write_text(text[cut:], "utf-8")
        flags = ["--data", training, "--val-data", validation, "--cache-dir", Path(folder, "cache")]
        run = timed([*LLAMA_SMALL, "train", *flags, "--out", out, "--json"])
        events = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        bits = min(event["val_bits_per_byte"] for event in events if "val_loss" in event)
    report("best model", f"{bits * math.log(2):.4f} nats a byte")
    report("whole command", f"{run.seconds:.0f} s, {run.output['tokens'] / 1e6:.2f} M tokens")
