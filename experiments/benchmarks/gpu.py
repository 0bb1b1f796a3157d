"""All that needs a GPU to be checked, in under ten minutes, into one file. gpu.sh starts it.

Each case runs in a process of its own. One that fails or runs out of time is recorded as such, and the
others go on. It downloads nothing.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from timing import LLAMA_SMALL, timed
from workloads import Workload, machine, script

from llama_small.config.fields import as_arguments

# SmolLM2-135M's blocks.
TUNED_SHAPE = {"dim": 576, "layers": 30, "heads": 9, "kv_heads": 3, "hidden_dim": 1536, "seq_len": 1024}
REHEARSAL_SHAPE = {"dim": 32, "layers": 1, "heads": 2, "kv_heads": 1, "hidden_dim": 32}
REHEARSAL = REHEARSAL_SHAPE | {"seq_len": 16, "max_documents": 20, "vocab_size": 400, "val_bytes": "1KiB"}
SECONDS_FOR_A_CASE = 180
BATCH_TOKENS = 32_768
PEER_BYTES = 39e9  # of memory, with which the peer takes a batch in one pass

parser = argparse.ArgumentParser("gpu.sh", description=__doc__)
parser.add_argument("--out", type=Path, default=Path("runs/gpu-results.json"))
parser.add_argument("--seconds", type=int, default=570, help="cases that don't fit in this are left out")
parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="cases with these in their names")
parser.add_argument("--rehearse", action="store_true", help="at tiny sizes, which a CPU can do")
parser.add_argument("--case", help=argparse.SUPPRESS)
parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
flags = parser.parse_args()
SMALLER = REHEARSAL if flags.rehearse else {}
STEPS = 4 if flags.rehearse else 40
TUNING_STEPS = 4 if flags.rehearse else 100


class SizedWorkload(Workload):
    @cached_property
    def values(self) -> dict[str, Any]:
        return super().values | SMALLER


def measure(name: str, **arguments: Any) -> Any:
    return script("device_cases.py", name, json.dumps(arguments)).output


def training(memory_share: float | None = None, **values: Any) -> dict[str, Any]:
    values = {"max_steps": 60} | values | SMALLER
    if flags.rehearse:
        values |= {"max_steps": STEPS, "batch_size": 4}
    return measure("training", values=values, memory_share=memory_share)


def tests() -> str:
    """The GPU against the CPU: losses, resuming, fine-tuning, generating, and several GPUs if there are."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "tests/execution/test_cuda.py"]
    workers = "--numprocesses=0" if flags.rehearse else "--numprocesses=4"
    result = subprocess.run([*command, workers], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout)
    return result.stdout.splitlines()[-1]


def against_transformers(name: str, compile_modes: list[str]) -> dict[str, Any]:
    """The same arithmetic on both sides, both compiled. The peer counts in the best of these modes."""
    workload = SizedWorkload(name, [], [], None)
    seq_len = workload.architecture.seq_len
    batch_size = 4 if flags.rehearse else BATCH_TOKENS // seq_len
    ours = training(**workload.values, recipe="llama", batch_size=batch_size, max_steps=STEPS, compile=True)
    passes = 1 if measure("machine")["memory_bytes"] > PEER_BYTES else 4
    job = (STEPS * batch_size * seq_len, batch_size, batch_size // passes)
    peers = [workload.peer(*job, compile_mode=mode) for mode in compile_modes]
    return _beside(ours, [peer.tokens_per_second for peer in peers])


def lora() -> dict[str, Any]:
    values = {"model": _base_model(), "data": _examples(), "lora": True, "batch_size": 16}
    values["max_steps"] = TUNING_STEPS
    half = TUNING_STEPS // 2  # The first half warms each side up.
    ours = measure("training", values=values, warming_steps=half)
    steps = measure("examples_of_steps", values=values)
    file = flags.scratch / "steps.json"
    file.write_text(json.dumps(steps))
    job = {"model": values["model"], "lora": True, "rows": 16, "steps": str(file), "bf16": machine()["bf16"]}
    tokens = sum(len(ids) for step in steps[half:] for ids, _ in step)
    speeds = []
    for compiles in (False, True):
        times = script("tuning_peer.py", json.dumps(job | {"compile": compiles})).output
        speeds.append(tokens / (times[-1] - times[half - 1]))
    return _beside(ours, speeds)


def generation() -> dict[str, float]:
    return measure("generation", model=_base_model(), new_tokens=2 if flags.rehearse else 32)


def grid() -> dict[str, float]:
    """Seconds for small cells, one at a time and as many as fit."""
    values = {"max_steps": 3 if flags.rehearse else 300, "seeds": 1 if flags.rehearse else 3} | SMALLER
    command = [*LLAMA_SMALL, "ablate", "--lr", "0.002", "0.004", "--json"]
    return {
        name: timed([*command, *as_arguments(values | {"jobs": jobs, "out": flags.scratch / name})]).seconds
        for name, jobs in [("one-job", 1), ("default", None)]
    }


def _beside(ours: dict[str, Any], peer_speeds: list[float]) -> dict[str, Any]:
    peer = {"peer_tokens_per_second": peer_speeds, "peer_precision": "bf16" if machine()["bf16"] else "fp32"}
    return ours | peer | {"ratio": ours["tokens_per_second"] / max(peer_speeds)}


def _base_model() -> str:
    values = TUNED_SHAPE | {"val_bytes": "1KiB"} | SMALLER | {"max_steps": 1, "batch_size": 1}
    timed([*LLAMA_SMALL, "train", *as_arguments(values), "--out", flags.scratch / "base", "--json"])
    return str(flags.scratch / "base/best")


def _examples() -> str:
    """Of very unequal lengths, as instructions are."""
    draw = random.Random(0)

    def words() -> str:
        length = 3 if flags.rehearse else min(100, 1 + int(draw.lognormvariate(3, 0.8)))
        return " ".join(str(draw.randrange(1000)) for _ in range(length))

    file = flags.scratch / "examples.jsonl"
    file.write_text(
        "".join(json.dumps({"instruction": words(), "output": words()}) + "\n" for _ in range(500))
    )
    return str(file)


# The most wanted first, in case the time runs out.
CASES: dict[str, Callable[[], Any]] = {
    "machine": partial(measure, "machine"),
    "tests": tests,
    "default run": training,
    "lora against PEFT": lora,
    "tiny against transformers": partial(against_transformers, "reference", ["default", "reduce-overhead"]),
    "base against transformers": partial(against_transformers, "base", ["default"]),
    "fp16": partial(training, precision="fp16"),
    "fp32": partial(training, precision="fp32"),
    "generation": generation,
    "out of memory": partial(training, memory_share=0.4, preset="small", batch_size=64, max_steps=10),
    "grid": grid,
    "memory with recompute": partial(training, preset="base", batch_size=32, max_steps=8, recompute=True),
    "default run, without a graph": partial(training, compile=False),
    "default run, compiled": partial(training, compile=True),
}


def run_case(name: str, scratch: str, seconds: float) -> Any:
    command = [sys.executable, __file__, *sys.argv[1:], "--case", name, "--scratch", scratch]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return {"error": f"stopped after {seconds:.0f} seconds"}
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    return (
        {"error": errors[-4000:]} if process.returncode else {"result": json.loads(output.splitlines()[-1])}
    )


def main() -> None:
    deadline = time.monotonic() + flags.seconds
    results = {}
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name in [name for name in CASES if any(word in name for word in flags.only)]:
            began = time.monotonic()
            if began < deadline:
                results[name] = run_case(name, scratch, min(SECONDS_FOR_A_CASE, deadline - began))
            else:
                results[name] = {"error": "no time was left: pass --only, or more --seconds"}
            results[name]["seconds"] = round(time.monotonic() - began)
            print(f"{name}: {json.dumps(results[name])}", flush=True)
            flags.out.write_text(json.dumps(results, indent=2) + "\n")
    failed = [name for name, result in results.items() if "error" in result]
    print(f"The results are in {flags.out}.")
    sys.exit(f"These cases have no result: {'; '.join(failed)}." if failed else None)


if flags.case:
    print(json.dumps(CASES[flags.case]()))
else:
    main()
