"""Every layout against one process."""

import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from llama_small.parallel.shards import Shards
from llama_small.parallel.world import World
from tests.parallel import worker
from tests.support import (
    ROOT,
    TORCHRUN,
    curve,
    load_model,
    make_documents,
    random_model,
    run,
    write_jsonl,
)

pytestmark = pytest.mark.xdist_group("layouts")
ON_TWO = {"data": {}, "tensor": {"tensor_parallel": 2}, "fsdp": {"fsdp": True}}
LAYOUTS = [*ON_TWO, "both"]
# Awkward on purpose: an odd vocabulary, a prime batch, grouped queries and padded micro-batches.
EXPERIMENTS = {
    "llama": {"recipe": "llama", "clip": 0.5, "lr": 3e-3},
    "fast": {"recipe": "fast"},
    "tied": {
        "recipe": "fast",
        "tie_embeddings": True,
        "dropout": 0.1,
        "input_noise": 0.1,
        "head_decay": 1,
        "recompute": True,
        "val_bytes": 30,
        "lr": 3e-3,  # At the default, rounding errors outgrow the tolerance within ten steps.
    },
}
IDEAS = ROOT / "experiments/ideas.py"
OWN_CODE = {
    "variant": f"{IDEAS}:qk_norm",
    "optimizer": "torch.optim:AdamW",
    "scheduler": f"{IDEAS}:one_minus_sqrt",
    "loss": f"{IDEAS}:z_loss",
}
COMPILED = {"compile": True, "recompute": True}
TUNES = {
    "full": {"log_every": 1, "lr": 1e-3, "dropout": 0.1, "batch_size": 5, "micro_batch_size": 2},
    "lora": {
        "log_every": 1,
        "lora": True,
        "lora_dropout": 0.1,
        "add_tokens": ["Say", "!Say"],
        "recompute": True,
    },
}
TUNED = [(layout, name) for layout in ON_TWO for name in TUNES if (layout, name) != ("tensor", "lora")]


def launch(folder, processes, jobs):
    command = [*TORCHRUN, "--standalone", f"--nproc-per-node={processes}", "-m", "tests.parallel.worker"]
    subprocess.run(
        [*command, json.dumps(jobs)], cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts")


@pytest.fixture(scope="module")
def base(small, folder):
    data = str(write_jsonl(folder / "a.jsonl", make_documents(800)))
    return small | {
        "data": data,
        "vocab_size": 2501,
        "kv_heads": 2,
        "batch_size": 7,
        "micro_batch_size": 2,
        "max_steps": 20,
        "log_every": 1,
        "val_bytes": 1000,
    }


@pytest.fixture(scope="module")
def results(base, tuning, folder):
    def jobs(layout, execution):
        listed = {
            f"{layout}-{name}": {"values": base | values | execution} for name, values in EXPERIMENTS.items()
        }
        listed[f"{layout}-compiled"] = {"values": base | EXPERIMENTS["llama"] | execution | COMPILED}
        listed[f"{layout}-uneven"] = {"do": "uneven_gradients", "values": base | execution}
        return listed

    def named(listed):
        for name, job in listed.items():
            job.get("values", {}).setdefault("out", name)
        return listed

    for name, values in EXPERIMENTS.items():
        run(base | values, out=str(folder / f"one-{name}"))
    for name, values in TUNES.items():
        run(tuning | values, out=str(folder / f"one-{name}"))
    run(base | OWN_CODE, out=str(folder / "one-own"))
    run(base, loss=OWN_CODE["loss"], out=str(folder / "one-own-loss"))
    moving = base | {"out": str(folder / "moved")}
    two = {name: job for layout, execution in ON_TWO.items() for name, job in jobs(layout, execution).items()}
    two |= {
        **{f"{layout}-{name}": {"values": tuning | TUNES[name] | ON_TWO[layout]} for layout, name in TUNED},
        "data-own": {"values": base | OWN_CODE},
        "tensor-own-loss": {"values": base | ON_TWO["tensor"] | {"loss": OWN_CODE["loss"]}},
        "layers": {"do": "fairscale_layers"},
        "shared": {"do": "shared_work"},
        "moved": {"values": moving | ON_TWO["tensor"], "stop_after": 6},
        **{
            f"{name}-wrong": {"values": base | ON_TWO[name], "muon_on_shards": True}
            for name in ("tensor", "fsdp")
        },
    }
    launch(folder, 2, named(two))
    worker.train(World(torch.device("cpu")), moving, stop_after=13)
    launch(folder, 4, named(jobs("both", ON_TWO["tensor"]) | {"moved": {"values": moving | ON_TWO["fsdp"]}}))
    return folder


@pytest.mark.parametrize("ranks", [1, 2])
def test_fairscales_layers_match_the_unsplit_ones_forward_and_backward(results, ranks, tmp_path):
    if ranks == 1:
        launch(tmp_path, 1, {"layers": {"do": "fairscale_layers"}})
    kinds, split = torch.load((tmp_path if ranks == 1 else results) / "layers.pt")
    assert {"ColumnParallelLinear", "RowParallelLinear", "ParallelEmbedding"} <= kinds
    assert_close(split, worker.forward_and_backward(random_model(worker.SHAPE, torch.float64), Shards()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_unequal_target_counts_give_one_processs_gradient(results, base, layout):
    assert_close(
        torch.load(results / f"{layout}-uneven.pt"), worker.uneven_gradients(base), atol=1e-6, rtol=1e-4
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("experiment", [*EXPERIMENTS, "compiled"])
def test_twenty_steps_give_one_processs_losses_and_model(results, layout, experiment):
    ours = results / f"{layout}-{experiment}"
    alone = results / f"one-{experiment.replace('compiled', 'llama')}"
    assert min(curve(results / "one-llama", "grad_norm")) > 0.5, "clipping must be active"
    for name in ("loss", "grad_norm", "lr", "val_loss", "val_accuracy"):
        assert curve(ours, name) == pytest.approx(
            curve(alone, name), abs=1e-3 if name == "grad_norm" else 1e-4
        )
    assert json.loads((ours / "summary.json").read_text())["sample"]
    assert_close(load_model(ours)[0].state_dict(), load_model(alone)[0].state_dict(), atol=2e-3, rtol=0)


def test_each_rank_computes_only_its_share_of_muons_matrices(results):
    assert torch.load(results / "shared.pt") == [0, 10, 21]


@pytest.mark.parametrize("layout", ["tensor", "fsdp"])
def test_muon_on_shards_would_be_caught(results, layout):
    assert curve(results / f"{layout}-wrong") != pytest.approx(curve(results / "one-fast"), abs=1e-3)


def test_a_run_moves_from_tensor_parallel_to_one_process_to_fsdp(results):
    assert {path.name for path in (results / "moved/checkpoints").iterdir()} == {"step-13", "step-20"}
    for name in ("loss", "val_loss"):
        assert curve(results / "moved", name) == pytest.approx(curve(results / "one-fast", name), abs=1e-4)
    states = [
        load_file(results / name / "checkpoints/step-20/optimizer.safetensors")
        for name in ("moved", "one-fast")
    ]
    assert_close(*states, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize(("layout", "tune"), TUNED)
def test_a_fine_tune_gives_one_processs_losses_and_model(results, layout, tune):
    ours, alone = results / f"{layout}-{tune}", results / f"one-{tune}"
    for name in ("loss", "grad_norm", "val_loss"):
        assert curve(ours, name) == pytest.approx(curve(alone, name), abs=1e-3)
    assert_close(load_model(ours)[0].state_dict(), load_model(alone)[0].state_dict(), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("layout", "name"), [("data", "own"), ("tensor", "own-loss")])
def test_own_code_gives_one_processs_losses(results, layout, name):
    for curve_name in ("loss", "val_loss"):
        alone = curve(results / f"one-{name}", curve_name)
        assert curve(results / f"{layout}-{name}", curve_name) == pytest.approx(alone, abs=1e-4)
