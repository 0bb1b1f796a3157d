import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoConfig, LlamaForCausalLM

from llama_small.config.model_config import CONFIG_NAMES
from llama_small.config.schedules import SCHEDULERS
from llama_small.data.batches import IGNORED
from llama_small.model.building import model_with
from llama_small.model.llama import EMBEDDING
from llama_small.model_io.writing import stored_name
from llama_small.parallel.shards import Shards
from llama_small.recipes import optimizers
from llama_small.recipes.optimizers import Muon, RowAdam, orthogonalize
from tests.support import curve, events, make_documents, make_trainer, run, write_jsonl

NOT_FAILED = torch.zeros(())


@pytest.fixture(scope="module")
def sampling(small, tmp_path_factory):
    """A vocabulary large enough for the sampled softmax."""
    data = write_jsonl(tmp_path_factory.mktemp("sampling") / "a.jsonl", make_documents(800))
    return small | {"data": str(data), "vocab_size": 2500}


def test_the_llama_recipe_takes_the_steps_of_transformers_model_under_torchs_adamw(small):
    trainer, batches, _ = make_trainer(
        small | {"recipe": "llama", "clip": 0.5, "lr": 3e-3}, micro_batch_size=3
    )
    shape = trainer.plan.architecture
    model = LlamaForCausalLM(
        AutoConfig.for_model("llama", **{b: getattr(shape, a) for a, b in CONFIG_NAMES.items()})
    )
    model.load_state_dict({stored_name(name): weight for name, weight in trainer.weights.items()})
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(1, 0), (2, 0.1)]
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-3, betas=(0.9, 0.95))
    for step in range(10):
        inputs, targets = map(torch.from_numpy, batches(step)[:2])
        loss = F.cross_entropy(model(inputs).logits.flatten(0, 1), targets.flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        stats = trainer.train_step(batches(step), lr_scale=1)
        assert norm > 0.5
        assert_close([stats.loss, stats.grad_norm], [loss, norm], atol=1e-4, rtol=0)
    for name, weight in trainer.weights.items():
        assert_close(weight, model.get_parameter(stored_name(name)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes", [{}, {"loss": "sampled"}, {"dropout": 0.2}, {"tie_embeddings": True, "loss": "sampled"}]
)
def test_any_split_of_a_batch_with_unequal_target_counts_gives_one_gradient(sampling, changes):
    gradients = []
    for rows, recompute in [(8, False), (1, False), (3, True)]:
        trainer, batches, _ = make_trainer(
            sampling | {"recipe": "llama", "recompute": recompute} | changes, rows
        )
        batch = batches(0)
        batch.targets[0], batch.targets[1, 2:], batch.targets[5, :9] = IGNORED, IGNORED, IGNORED
        assert trainer.accumulate_gradients(batch)[1] == ("loss" in changes)
        gradients.append(trainer.gradients())
    assert_close(gradients[1], gradients[0], atol=1e-6, rtol=1e-4)
    assert_close(gradients[2], gradients[0], atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("recipe", ["llama", "fast"])
def test_a_batch_without_targets_leaves_the_weights_finite(small, recipe):
    trainer, batches, _ = make_trainer(small | {"recipe": recipe})
    batch = batches(0)
    batch.targets[:] = IGNORED
    trainer.train_step(batch, 1)
    assert not trainer.guard.failed
    assert all(weight.isfinite().all() for weight in trainer.weights.values())


@pytest.mark.parametrize("recipe", ["llama", "fast"])
@pytest.mark.parametrize("poison", [math.nan, math.inf, 3e38])
def test_a_non_finite_gradient_never_reaches_the_weights(small, recipe, poison):
    trainer, batches, _ = make_trainer(small | {"recipe": recipe})
    trainer.train_step(batches(0), 1)
    before = copy.deepcopy(trainer.weights)
    for gradient in trainer.gradients().values():
        gradient[:5] = poison
    for step in (1, 2):
        trainer.train_step(batches(step), 1)
    assert trainer.guard.failed
    assert_close(trainer.weights, before, atol=0, rtol=0)


@pytest.mark.parametrize("shape", [(32, 32), (48, 32), (32, 48)])
def test_muon_takes_the_steps_of_torchs_given_its_polynomials(shape, monkeypatch):
    monkeypatch.setattr(optimizers, "NEWTON_SCHULZ", [(3.4445, -4.7750, 2.0315)] * 5)
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = {"w": start.clone()}, torch.nn.Parameter(start.clone())
    muon = Muon(ours, lr=0.02, momentum=0.9, weight_decay=0.1, dtype=torch.float32, shards=Shards())
    reference = torch.optim.Muon([theirs], lr=0.02, momentum=0.9, weight_decay=0.1)
    for step in range(5):
        theirs.grad = torch.randn(shape)
        muon.step({"w": theirs.grad.clone()}, step, 1.0, NOT_FAILED)
        reference.step()
    assert (ours["w"] - theirs).norm() < 0.05 * (theirs - start).norm()  # Theirs rounds to bf16.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_out_their_values(dtype):
    matrices = torch.randn(2, 96, 32, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, 32)
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    core = left.mT @ orthogonalize(matrices, dtype).float() @ right.mT
    assert_close(core, torch.eye(32).expand(2, -1, -1), atol=0.4, rtol=0)


def test_row_adam_follows_its_formula():
    draw, groups = np.random.default_rng(0), np.array([[4, 2], [4, 3], [1, 3], [1, 0]])
    weight, expected, variance = torch.zeros(4, 6), np.zeros((4, 6)), 0
    optimizer = RowAdam({"w": weight}, 0.1, 0.9, Shards(), torch.from_numpy(groups), group_lr=0.03)
    members = np.vstack([np.eye(4), [(groups == group).any(axis=1) for group in range(1, 5)]])
    for step in range(4):
        gradient = draw.normal(size=(4, 6)) * (np.arange(4) != step)[:, None]
        optimizer.step({"w": torch.tensor(gradient, dtype=torch.float32)}, step, 0.5, NOT_FAILED)
        sums = members @ gradient
        variance = 0.9 * variance + 0.1 * (sums**2).mean(axis=1, keepdims=True)
        steps = sums / np.sqrt(variance / (1 - 0.9 ** (step + 1)) + 1e-24)
        expected -= 0.5 * members.T @ (np.repeat([0.1, 0.03], 4)[:, None] * steps)
    assert_close(weight.numpy(), expected.astype(np.float32))


@pytest.mark.parametrize("tied", [False, True])
def test_fast_starts_near_the_entropy_of_the_pieces_and_is_not_dead(small, tied):
    trainer, batches, corpus = make_trainer(
        small | {"tie_embeddings": tied, "dim": 128, "batch_size": 64}, 64
    )
    model, batch = model_with(trainer.plan.architecture, trainer.weights), batches(0)
    logits = model.logits(model(torch.from_numpy(batch.inputs))).flatten(0, 1)
    unigram = -np.log(corpus.vocabulary.frequencies[batch.targets]).mean()
    assert (
        F.cross_entropy(logits, torch.from_numpy(batch.targets).flatten()).item()
        < (unigram + math.log(400)) / 2
    )
    trainer.accumulate_gradients(batch)
    assert trainer.gradients()[EMBEDDING].any()
    assert trainer.gradients()["layers.0.mlp.down_proj.weight"].any()


@pytest.mark.parametrize("changes", [{}, {"tie_embeddings": True}, {"lr": 1e-3}])
def test_fast_beats_llama_at_equal_tokens(small, changes):
    losses = [
        run(small, recipe=name, max_steps=60, **changes).summary["final_val_loss"]
        for name in ("fast", "llama")
    ]
    assert losses[0] < losses[1] - 0.3


def test_a_sampled_loss_is_labelled_and_ends_near_the_exact_one(sampling):
    sampled, exact = (run(sampling, loss=loss, max_steps=60) for loss in ("sampled", "exact"))
    assert curve(sampled.folder, "loss_is_estimate")[0]
    assert not any(curve(exact.folder, "loss_is_estimate"))
    assert sampled.summary["final_val_loss"] == pytest.approx(exact.summary["final_val_loss"], abs=0.03)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("recipe", ["llama", "fast"])
def test_every_scheduler_trains_with_both_recipes(small, scheduler, recipe):
    losses = curve(run(small, scheduler=scheduler, recipe=recipe, max_steps=20, warmup=2).folder)
    assert losses[-1] < losses[0] - 0.1


def test_the_rate_ignores_chunks_and_accumulation(small):
    values = {"scheduler": "linear", "lr": 0.01, "warmup": 2, "log_every": 1, "cache_dir": "own"}
    logged = events(run(small, chunk_size=7, micro_batch_size=3, **values).folder, "lr")
    assert [event["lr"] for event in logged] == pytest.approx(
        [0.005, 0.01, *(n / 1000 for n in range(10, 0, -1))]
    )
