import dataclasses
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from llama_small.config.architecture import Architecture, Lora
from llama_small.config.execution_settings import ExecutionSettings
from llama_small.data.batches import Batch
from llama_small.errors import UserError
from llama_small.execution import memory
from llama_small.execution.hardware import Hardware
from llama_small.execution.micro_batches import my_micro_batches
from llama_small.execution.objective import Objective
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.process import container_memory
from tests.support import curve, make_trainer, run

LLAMA_1B = Architecture(128_256, 2048, 16, 32, 8, 8192, 1024, tie_embeddings=True)
LLAMA_8B = Architecture(128_256, 4096, 32, 32, 8, 14_336, 1024)


@pytest.fixture(scope="module")
def lora_plan(small):
    lora = Lora(16, 32, 0, tuple("qkvo"))
    changes = {"architecture": LLAMA_1B, "lora": lora, "example_tokens": 200.0, "batch_size": 16}
    return dataclasses.replace(make_trainer(small)[0].plan, optimizer="adamw", **changes)


@pytest.fixture
def choose(monkeypatch):
    """The micro-batch on a machine with these GB."""

    def call(plan, gpu=None, free=None, host=64, **flags):
        monkeypatch.setattr(
            memory, "total_memory", lambda device: (host if device.type == "cpu" else gpu) * 1e9
        )
        monkeypatch.setattr(memory, "free_memory", lambda device: (free or gpu or host) * 1e9)
        device = torch.device("cuda" if gpu else "cpu")
        hardware = Hardware(device, torch.float16 if gpu else torch.float32, compiles=False, may_round=True)
        return memory.choose_micro_batch(plan, ExecutionSettings(**flags), hardware, Layout(World(device)))

    return call


def test_lora_is_refused_only_where_it_cannot_fit(lora_plan, choose):
    assert choose(lora_plan, gpu=15.8, host=12.7) >= 8
    assert choose(lora_plan, gpu=8, recompute=True) >= 4
    large = dataclasses.replace(lora_plan, architecture=LLAMA_8B)
    assert choose(large, gpu=40, recompute=True) >= 16
    with pytest.raises(UserError, match="needs about"):
        choose(large, gpu=15.8, recompute=True)
    with pytest.raises(UserError, match="host's memory"):  # Its merge is 32 GB.
        choose(large, gpu=40, host=24, recompute=True)


def test_free_memory_decides_on_a_gpu_and_is_only_mentioned_on_a_cpu(lora_plan, choose, capsys):
    assert choose(lora_plan, gpu=24, free=10) < choose(lora_plan, gpu=24)
    assert choose(lora_plan, free=2) == choose(lora_plan)
    memory.say_if_memory_is_taken(5e9, torch.device("cpu"))
    assert not capsys.readouterr().err
    memory.say_if_memory_is_taken(70e9, torch.device("cpu"))
    assert "is free" in capsys.readouterr().err


def test_a_batch_of_long_examples_that_fits_is_one_micro_batch(lora_plan, choose):
    tokens = np.ones((16, 400), np.int64)
    size = choose(lora_plan, gpu=80)
    assert len(my_micro_batches(Batch(tokens, tokens, np.full(16, 400)), size * 200, 0, 1)) == 1
    assert choose(lora_plan, gpu=80, micro_batch_size=4) == 4


@pytest.mark.parametrize(
    ("memberships", "limits", "expected"),
    [
        ("0::/job/step", {"job/memory.max": "4000\n", "job/step/memory.max": "max\n"}, 4000),
        ("0::/", {"memory.max": "3000\n"}, 3000),
        ("5:cpu:/a\n4:memory:/docker/out-of-sight", {"memory/memory.limit_in_bytes": "2000\n"}, 2000),
        ("0::/user", {}, float("inf")),
    ],
)
def test_a_containers_or_a_jobs_limit_is_found(memberships, limits, expected):
    files = {"proc/self/cgroup": memberships} | {
        f"sys/fs/cgroup/{name}": text for name, text in limits.items()
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert container_memory(Path.cwd()) == expected


def test_a_run_past_its_containers_limit_is_refused(small, monkeypatch):
    monkeypatch.setattr(memory, "container_memory", lambda: 500e6)
    with pytest.raises(UserError, match="can use 450MB"):
        run(small)


@pytest.fixture
def device_memory(monkeypatch):
    """A micro-batch of more than `sequences` runs out, after it has added to the gradients."""
    limit = SimpleNamespace(sequences=8, in_validation=8)
    forward = Objective.forward

    def limited(objective, batch):
        if len(batch.inputs) > (limit.sequences if objective.training else limit.in_validation):
            if objective.training:
                forward(objective, batch).backward()
            torch.empty(1 << 50)
        return forward(objective, batch)

    monkeypatch.setattr(Objective, "forward", limited)
    return limit


def test_running_out_halves_the_micro_batch_and_gives_the_same_losses(small, device_memory, capsys):
    values = small | {"max_steps": 3, "log_every": 1, "dropout": 0.1, "val_bytes": 500}
    run(values, out="roomy")
    device_memory.sequences = 3
    device_memory.in_validation = 1
    run(values, out="tight")
    assert capsys.readouterr().err.count("Out of memory") == 3
    for name in ("loss", "grad_norm", "val_loss"):
        assert curve("tight", name) == pytest.approx(curve("roomy", name), abs=1e-4)


def test_running_out_with_one_sequence_is_an_error_that_names_the_way_out(small, device_memory):
    device_memory.sequences = 0
    with pytest.raises(UserError, match="--recompute"):
        run(small)
