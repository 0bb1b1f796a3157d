"""What a GPU would find: a tensor on the wrong device, a host that waits, and too many launches."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, make_documents, write_jsonl

pytestmark = pytest.mark.xdist_group("second device")


@pytest.fixture(scope="module")
def results(small, tuning, tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    data = str(write_jsonl(folder / "a.jsonl", make_documents(800)))
    # The vocabulary is large enough to be sampled, and no multiple of 8.
    changes = {"data": data, "vocab_size": 2501, "kv_heads": 2, "max_steps": 3, "val_bytes": 500}
    settings = [small | changes, tuning | {"max_steps": 2, "val_documents": 4}]
    subprocess.run(
        [sys.executable, "-m", "tests.execution.on_second_device", *map(json.dumps, settings)],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        check=True,
    )
    return json.loads((folder / "results.json").read_text())


def succeeded(result):
    assert "error" not in result, result["error"]
    return result


@pytest.mark.parametrize("use", ["fast", "llama", "resumed", "lora", "variant", "generation", "evaluation"])
def test_a_second_device_gives_the_cpus_results(results, use):
    (on_cpu, _), (on_second, operations) = results[use]
    assert succeeded(on_second) == pytest.approx(succeeded(on_cpu), abs=1e-4)
    assert operations > 100


def test_a_tensor_that_is_left_on_the_cpu_is_caught(results):
    assert succeeded(results["planted"]) == ["batch", "optimizer"]


@pytest.mark.parametrize(
    ("kind", "most", "most_in_update"),
    [("fast", 570, 140), ("llama", 470, 30), ("fp16", 640, 185), ("lora", 570, 25)],
)
def test_a_step_never_makes_the_host_wait_and_launches_little(results, kind, most, most_in_update):
    """The update is what a CUDA graph doesn't cover. Raise a bound only for a gain that is worth it."""
    counts = succeeded(results["steps"])[kind]
    assert counts["host_reads"] == 0
    assert counts["operations"] <= most, counts
    assert counts["update"] <= most_in_update


def test_generating_in_fp16_keeps_the_cache_in_fp16_and_gives_fp32s_text(results):
    greedy = results["generation"][0][0][:2]
    assert succeeded(results["generation_in_fp16"]) == {"texts": greedy, "keys": ["torch.float16"]}


def test_muons_stacks_are_merged_only_where_that_changes_nothing(results):
    assert succeeded(results["merging"]) == [True, True, False]
