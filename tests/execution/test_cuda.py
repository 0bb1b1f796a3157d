"""The CUDA path against the CPU's. Run with experiments/benchmarks/gpu.sh."""

import subprocess

import pytest
import torch

from llama_small.execution.cuda_graphs import Replayed
from tests.support import TORCHRUN, curve, flags, make_documents, make_trainer, run, write_jsonl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def values(small):
    data = str(write_jsonl("a.jsonl", make_documents(800)))
    return small | {"data": data, "vocab_size": 2500, "max_steps": 20, "log_every": 1, "micro_batch_size": 4}


@pytest.mark.parametrize("recipe", ["llama", "fast"])
@pytest.mark.parametrize(
    ("precision", "compiled", "tolerance"), [("fp32", False, 1e-3), ("fp32", True, 1e-3), ("bf16", True, 0.1)]
)
def test_a_gpu_gives_the_cpus_losses(values, recipe, precision, compiled, tolerance):
    values |= {"recipe": recipe, "dropout": 0.1, "eval_every": 10}
    run(values, out="cpu")
    run(values, out="gpu", device="cuda", precision=precision, compile=compiled)
    for name in ("loss", "val_loss"):
        assert curve("gpu", name) == pytest.approx(curve("cpu", name), abs=tolerance)


@pytest.mark.parametrize("recipe", ["llama", "fast"])
def test_a_replayed_step_never_waits_for_the_gpu(values, recipe):
    trainer, batches, _ = make_trainer(
        values | {"recipe": recipe, "device": "cuda", "precision": "auto", "compile": True}
    )
    assert isinstance(trainer._forward_backward, Replayed)
    for step in range(6):
        trainer.train_step(batches(step), 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stats = trainer.train_step(batches(6), 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stats.loss.isfinite()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("layout", [{}, {"tensor_parallel": 2}, {"fsdp": True}])
def test_two_gpus_give_the_cpus_losses(values, layout):
    run(values, out="cpu")
    arguments = flags(values | layout, out="gpus", device="cuda")
    subprocess.run(
        [*TORCHRUN, "--standalone", "--nproc-per-node=2", "-m", "llama_small.train", *arguments], check=True
    )
    assert curve("gpus") == pytest.approx(curve("cpu"), abs=1e-3)
