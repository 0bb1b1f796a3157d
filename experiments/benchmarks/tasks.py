"""`evaluate --task` against lm-eval on the same questions, from process start."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import LLAMA_SMALL, TUNED_ALLOCATOR, peer_environment, report, timed
from workloads import machine

# lm-eval's definitions of our tasks, for records as BLiMP and llm-foundry's ARC have them.
THEIR_TASKS = {
    "pairs": {
        "doc_to_text": "",
        "doc_to_choice": "{{ [sentence_good, sentence_bad] }}",
        "doc_to_target": 0,
        "target_delimiter": "",
    },
    "choice": {"doc_to_text": "{{ query }}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": "gold"},
}
THEIR_BATCH_SIZES = (16, 64)


def tasks(model: str, files: dict[str, Path | None]) -> None:
    """`files` has a JSON Lines file for each task that is to be timed."""
    if not shutil.which("lm-eval") or not any(files.values()):
        sys.exit("--suite tasks needs lm-eval on the PATH, and --pairs FILE or --choice FILE")
    for task, file in files.items():
        if not file:
            continue
        print(f"--task {task} on {file.name}, {model}, from process start")
        peer_seconds = []
        for batch_size in THEIR_BATCH_SIZES:
            accuracy, seconds = _lm_eval(model, task, file, batch_size)
            report(f"lm-eval, batch {batch_size}", f"{accuracy:.1%} in {seconds:.1f} s")
            peer_seconds.append(seconds)
        ours = timed([*LLAMA_SMALL, "evaluate", model, "--task", task, "--data", file, "--json"])
        report("llama_small", f"{ours.output['accuracy']:.1%} in {ours.seconds:.1f} s")
        report("ratio", f"{min(peer_seconds) / ours.seconds:.2f}x")


def _lm_eval(model: str, task: str, file: Path, batch_size: int) -> tuple[float, float]:
    """Its accuracy and its seconds."""
    definition = THEIR_TASKS[task] | {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file.resolve())}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "metric_list": [{"metric": "acc"}],
    }
    dtype = "bfloat16" if machine()["bf16"] else "float32"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "local.yaml").write_text(json.dumps(definition))  # JSON is YAML.
        command = ["lm-eval", "--model", "hf", "--model_args", f"pretrained={model},dtype={dtype}"]
        command += ["--tasks", f"{folder}/local.yaml", "--batch_size", str(batch_size)]
        command += ["--device", "cuda" if machine()["gpu"] else "cpu", "--output_path", folder]
        began = time.time()
        subprocess.run(command, env=peer_environment(TUNED_ALLOCATOR), capture_output=True, check=True)
        seconds = time.time() - began
        results = json.loads(next(Path(folder).rglob("results*.json")).read_text())["results"]
    return results["local"]["acc,none"], seconds
