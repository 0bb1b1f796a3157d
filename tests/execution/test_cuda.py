"""The CUDA path against the CPU's. Run with experiments/benchmarks/gpu.sh."""

import subprocess

import pytest
import torch

from llama_small.api import load
from llama_small.execution.cuda_graphs import Replayed
from llama_small.execution.packed_attention import PaddedAttention, VariableLengthAttention
from tests.support import TORCHRUN, curve, flags, make_documents, make_trainer, run, stop_after, write_jsonl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ON_GPU = {"device": "cuda", "precision": "auto", "compile": None}


@pytest.fixture
def values(small):
    data = str(write_jsonl("a.jsonl", make_documents(800)))
    return small | {"data": data, "vocab_size": 2501, "max_steps": 20, "log_every": 1, "micro_batch_size": 4}


def assert_same_losses(folder, other, tolerance):
    for name in ("loss", "val_loss"):
        assert curve(folder, name) == pytest.approx(curve(other, name), abs=tolerance)


@pytest.mark.parametrize("recipe", ["llama", "fast"])
@pytest.mark.parametrize(
    ("precision", "compiled", "tolerance"),
    [("fp32", False, 1e-3), ("fp32", None, 1e-3), ("fp16", None, 0.05), ("auto", True, 0.1)],
)
def test_a_gpu_gives_the_cpus_losses(values, recipe, precision, compiled, tolerance):
    values |= {"recipe": recipe, "dropout": 0.1, "eval_every": 10}
    run(values, out="cpu")
    run(values, out="gpu", device="cuda", precision=precision, compile=compiled)
    assert_same_losses("gpu", "cpu", tolerance)


def test_a_run_in_fp16_resumes(values):
    values |= ON_GPU | {"precision": "fp16"}
    stop_after(7, values | {"out": "resumed"})
    assert_same_losses(run(values, out="resumed").folder, run(values, out="unbroken").folder, 0.01)


@pytest.mark.parametrize(("precision", "compiled"), [("fp32", None), ("auto", None), ("auto", True)])
def test_lora_attends_in_one_call_and_gives_the_cpus_losses(tuning, precision, compiled):
    tuning = tuning | {"lora": True, "log_every": 1}
    on_gpu = tuning | {"device": "cuda", "precision": precision, "compile": compiled}
    has_flash = precision == "auto" and torch.cuda.get_device_capability()[0] >= 8
    form = VariableLengthAttention if has_flash else PaddedAttention
    assert isinstance(make_trainer(on_gpu)[0]._objective._packed, form)
    assert_same_losses(run(on_gpu, out="gpu").folder, run(tuning, out="cpu").folder, 0.1)


@pytest.mark.parametrize("lora", [{}, {"lora": True, "lora_dropout": 0.1}])
def test_replayed_fine_tuning_gives_the_losses_of_launching_each_kernel(tuning, lora):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs flash attention")
    tuning = tuning | ON_GPU | lora | {"max_steps": 20, "log_every": 1, "lr": 1e-3}
    assert isinstance(make_trainer(tuning)[0]._forward_backward, Replayed)
    launched = run(tuning, out="launched", compile=False).folder
    assert_same_losses(run(tuning, out="replayed").folder, launched, 0.02)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_gpu_generates_and_scores_as_the_cpu_does(pretrained, corpus_file, precision):
    models = [load(pretrained, device="cuda", precision=precision), load(pretrained, device="cpu")]
    ours, theirs = (
        model.complete(["The", "The ba du a"], temperature=0, max_new_tokens=4) for model in models
    )
    assert ours == theirs
    ours, theirs = (model.evaluate(corpus_file).loss for model in models)
    assert ours == pytest.approx(theirs, abs=0.02)


@pytest.mark.parametrize("recipe", ["llama", "fast"])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_replayed_step_never_waits_for_the_gpu(values, recipe, precision):
    trainer, batches, _ = make_trainer(values | ON_GPU | {"recipe": recipe, "precision": precision})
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
    assert_same_losses("gpus", "cpu", 1e-3)
