"""Generating and scoring, against transformers in our precision and llama.cpp in f16."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from timing import LLAMA_SMALL, Timed, peer_environment, report, timed
from workloads import HUB_MODEL, Workload, machine, script

from llama_small.config.fields import as_arguments
from llama_small.hub import model_folder
from llama_small.process import usable_cores

NEW_TOKENS, PROMPT_WORDS = 100, 8
SCORED_TEXTS = 224


def generation(workload: Workload) -> None:
    words = "".join(section.text for section in workload.corpus.validation_text.sections()).split()
    prompts = [" ".join(words[start : start + PROMPT_WORDS]) for start in range(0, 3200, 100)]
    with _briefly_trained(workload) as ours:
        for title, folder, batch in [
            (workload, ours, 1),
            (workload, ours, 32),
            (HUB_MODEL, model_folder(HUB_MODEL), 1),
        ]:
            print(f"Greedy generation, {title}, batch {batch}, {NEW_TOKENS} tokens")
            job = {"folder": str(folder), "prompts": prompts[:batch], "new_tokens": NEW_TOKENS}
            peers = {"transformers": _side("their_generation", **job, bf16=machine()["bf16"]).output}
            if shutil.which("llama-batched-bench"):
                peers["llama.cpp"] = _llama_cpp_rate(folder, batch)
            rate = _side("our_generation", **job).output
            for name, figure in (peers | {"llama_small": rate}).items():
                report(name, f"{figure:,.0f} tokens/s")
            report("ratio", f"{rate / max(peers.values()):.2f}x")
        print("From process start, the median of five")
        report("first generated text", f"{_first_output('generate', ours, '--temperature', 0):.2f} s")
        report("--help", f"{_first_output('--help'):.2f} s")


def scoring(workload: Workload) -> None:
    text = "".join(section.text for section in workload.corpus.validation_text.sections())
    with _briefly_trained(workload) as ours:
        cases = [
            (workload, ours, workload.architecture.seq_len, 1 << 20),
            (HUB_MODEL, HUB_MODEL, 1024, 1 << 16),
        ]
        for title, folder, seq_len, chars in cases:
            (file := ours.parent / "text.txt").write_text(text[:chars], "utf-8")
            print(f"Scoring {len(text[:chars]):,} characters, {title}, from process start")
            job = {"folder": str(folder), "file": str(file), "seq_len": seq_len, "bf16": machine()["bf16"]}
            sizes = dict.fromkeys(max(1, tokens // seq_len) for tokens in (512, 1024))
            peer = min(
                (_side("their_scoring", **job, rows=rows) for rows in sizes), key=lambda run: run.seconds
            )
            mine = timed([*LLAMA_SMALL, "evaluate", folder, "--data", file, "--seq-len", seq_len, "--json"])
            for name, run in [("transformers", peer), ("llama_small", mine)]:
                report(
                    name,
                    f"loss {run.output['loss']:.3f} in {run.seconds:.1f} s, {run.peak_bytes / 1e9:.2f} GB",
                )
            report("ratio", f"{peer.seconds / mine.seconds:.2f}x")
        _surprisals(str(ours), text.split())


def _surprisals(folder: str, words: list[str]) -> None:
    """Both sides in fp32, since surprisals are compared one by one."""
    print(f"model.score on {SCORED_TEXTS} texts of 5 to 60 words, after a warm-up")
    texts = [" ".join(words[60 * number :][: 5 + number % 56]) for number in range(SCORED_TEXTS)]
    peer = max(_side("their_surprisals", folder=folder, texts=texts, rows=rows).output for rows in (4, 16))
    ours = _side("our_surprisals", folder=folder, texts=texts).output
    report("transformers", f"{peer:,.0f} tokens/s")
    report("llama_small", f"{ours:,.0f} tokens/s")
    report("ratio", f"{ours / peer:.2f}x")


@contextmanager
def _briefly_trained(workload: Workload) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        brief = {"max_steps": 10, "compile": False, "val_bytes": 8192, "out": folder}
        timed([*LLAMA_SMALL, "train", *as_arguments(workload.values | brief), "--json"])
        yield Path(folder, "best")


def _side(function: str, **job: Any) -> Timed:
    return script("using_sides.py", function, json.dumps(job))


def _llama_cpp_rate(folder: Path, batch: int) -> float:
    """Its decoding alone, without prompts or sampling, at the better of its two kinds of attention."""
    with tempfile.TemporaryDirectory() as scratch:
        timed([*LLAMA_SMALL, "export", folder, "--gguf", file := Path(scratch, "model.gguf"), "--json"])
        sizes = ["-npp", 12, "-ntg", NEW_TOKENS, "-npl", f"{batch},{batch}"]
        sizes += ["-c", 256 * batch, "-t", usable_cores()]
        rates = []
        for flash in ("on", "off"):
            command = ["llama-batched-bench", "-m", file, *sizes, "-fa", flash, "--output-format", "jsonl"]
            lines = subprocess.check_output(
                list(map(str, command)), env=peer_environment({}), stderr=subprocess.DEVNULL, text=True
            )
            rates += [json.loads(line)["speed_tg"] for line in lines.splitlines() if line.startswith("{")]
        return max(rates)


def _first_output(*arguments: Any) -> float:
    seconds = []
    for _ in range(5):
        start, command = time.perf_counter(), [*LLAMA_SMALL, *map(str, arguments)]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
            process.stdout.read(1)
            seconds.append(time.perf_counter() - start)
            process.stdout.read()
    return sorted(seconds)[2]
