import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from llama_small.api import load
from llama_small.errors import UserError
from llama_small.model.attention import PackedAttention, Packing
from llama_small.model_io.writing import stored_name
from llama_small.parallel.world import World
from tests.parallel import worker
from tests.support import (
    curve,
    final_bytes,
    flags,
    load_model,
    logits_of,
    make_examples,
    make_trainer,
    run,
    write_records,
)

LORA = {"lora": True, "lora_rank": 4, "lora_alpha": 12, "lora_targets": ["all"]}
IDS = list(range(1, 400, 9))


@pytest.mark.parametrize("micro_batch_size", [1, 6])
def test_loss_and_gradients_equal_transformers_with_the_same_labels(tuning, pretrained, micro_batch_size):
    trainer, batches, _ = make_trainer(tuning, micro_batch_size)
    batch, theirs = batches(0), AutoModelForCausalLM.from_pretrained(pretrained / "best")
    assert len(set(batch.lengths)) > 2
    ids = np.pad(batch.inputs, [(0, 0), (0, 1)])
    labels = np.pad(batch.targets, [(0, 0), (1, 0)], constant_values=-100)
    expected = theirs(torch.from_numpy(ids), labels=torch.from_numpy(labels)).loss
    expected.backward()
    assert_close(trainer.accumulate_gradients(batch)[0], expected)
    for name, gradient in trainer.gradients().items():
        assert_close(gradient, theirs.get_parameter(stored_name(name)).grad, atol=1e-5, rtol=1e-3)


def test_editing_a_packed_example_leaves_the_next_ones_output_unchanged(pretrained):
    model, packed = load_model(pretrained)[0], PackedAttention()
    packed.expect(Packing.of([3, 4]))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    first, second = (
        model(torch.tensor([[1, n, 9, 1, 5, 6, 7]]), positions, [packed.attend] * 2) for n in (50, 60)
    )
    assert torch.equal(first[:, 3:], second[:, 3:])
    assert not torch.equal(first[:, 2], second[:, 2])
    assert_close(first[:, 3:], model(torch.tensor([[1, 5, 6, 7]])))


def test_a_toy_fine_tune_answers_and_stops_by_itself(command, tuning, monkeypatch):
    code, output, _ = command("finetune", *flags(tuning, max_steps=100, out="tuned"))
    assert (code, "That is down from" in output) == (0, True)
    answers = load("tuned").complete([e["instruction"] for e in make_examples(12)], temperature=0)
    assert all(one.ending == "end" and one.text.endswith("!") for one in answers)

    monkeypatch.setattr("sys.stdin", io.StringIO("Say The\nSay a\n"))
    first, second = command("generate", "tuned", "--interactive", "--temperature", 0)[1].splitlines()
    turns = zip(["user", "assistant", "user"], ["Say The", first, "Say a"], strict=True)
    assert second == load("tuned").generate([{"role": r, "content": c} for r, c in turns], temperature=0)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("added", [[], ["<say>", "!Say"]])
def test_peft_loads_our_adapter_and_it_agrees_with_the_merged_model(small, tuning, tied, added):
    base = run(small, tie_embeddings=True).folder if tied else Path(tuning["model"])
    folder = run(tuning | LORA, model=str(base), add_tokens=added).folder
    checkpoint, theirs = folder / "checkpoints/step-6", AutoModelForCausalLM.from_pretrained(base / "best")
    assert not (checkpoint / "model.safetensors").exists()
    theirs.resize_token_embeddings(400 + len(added), mean_resizing=False)
    ids = IDS + [400, 401][: len(added)]
    with torch.no_grad():
        expected = PeftModel.from_pretrained(theirs, checkpoint)(torch.tensor([ids])).logits[0]
    for ours in (folder / "final", checkpoint):
        assert_close(logits_of(ours, ids), expected, atol=1e-4, rtol=1e-4)
    assert (logits_of(base, IDS) - expected[: len(IDS), :400]).abs().max() > 0.1
    assert load(folder, precision="fp32").generator.has_template


@pytest.mark.parametrize("changes", [{}, LORA])
def test_added_tokens_start_near_the_mean_and_are_trained_and_saved(tuning, pretrained, changes):
    values, before = tuning | changes | {"add_tokens": ["Say "]}, load(pretrained).stored.weights()
    untrained, trained = (load(run(values, lr=lr).folder).stored for lr in (1e-12, 1e-2))
    for name in ("embed_tokens.weight", "lm_head.weight"):
        old, first, last = before[name], untrained.weights()[name][400], trained.weights()[name][400]
        assert (first - old.mean(0)).norm() < 0.2 * (old - old.mean(0)).norm(dim=1).mean()
        assert (last - first).abs().max() > 1e-3
    assert 400 in AutoTokenizer.from_pretrained(trained.folder)("Say it").input_ids


def test_the_merged_model_scores_what_the_adapter_did(tuning):
    Path("val.jsonl").write_text("".join(Path(tuning["data"]).read_text().splitlines(keepends=True)[:9]))
    result = run(tuning | LORA, val_data="val.jsonl", lora_dropout=0.2)
    scores = load(result.folder, precision="fp32").evaluate("val.jsonl", seq_len=128)
    assert scores.loss == pytest.approx(result.summary["best_val_loss"], abs=1e-4)
    assert scores.loss < result.summary["first_val_loss"] - 0.5


@pytest.mark.parametrize("changes", [{"dropout": 0.1}, LORA | {"lora_dropout": 0.1, "add_tokens": ["Say "]}])
def test_a_resumed_fine_tune_ends_with_an_unbroken_ones_bytes(tuning, changes):
    values = (
        tuning
        | changes
        | {"max_steps": None, "epochs": 1.5, "batch_size": 16, "eval_every": "0.5ep", "keep": 1}
    )
    worker.train(World(torch.device("cpu")), values | {"out": "broken"}, stop_after=4)
    assert [path.name for path in Path("broken/checkpoints").iterdir()] == ["step-4"]
    resumed, unbroken = run(values, out="broken"), run(values, out="unbroken")
    assert final_bytes("broken") == final_bytes("unbroken")
    assert curve("broken", "val_loss") == curve("unbroken", "val_loss")
    assert resumed.summary["tokens"] == unbroken.summary["tokens"]


def test_a_changed_base_is_refused_by_a_resume_and_by_a_checkpoint(small, tuning, pretrained):
    shutil.copytree(pretrained / "best", "base")
    run(tuning | LORA, model="base", out="tuned")
    shutil.copy(run(tuning, max_steps=1).folder / "best/model.safetensors", "base")
    with pytest.raises(UserError, match="What differs: the model to start from"):
        run(tuning | LORA, model="base", out="tuned")
    with pytest.raises(UserError, match="has changed since"):
        load("tuned/checkpoints/step-6").generate()
    assert isinstance(load("tuned").generate(), str)


def test_plain_text_is_fine_tuned_on_without_a_template(small, tuning):
    folder = run(tuning | LORA, data=small["data"], lr=None).folder
    assert not load(folder).generator.has_template
    assert any(
        t.any()
        for n, t in load_file(folder / "checkpoints/step-6/adapter_model.safetensors").items()
        if "lora_B" in n
    )


def test_compiled_bf16_lora_follows_the_eager_fp32_run(tuning):
    eager = run(tuning | LORA, log_every=1, out="eager").folder
    compiled = run(tuning | LORA, log_every=1, compile=True, precision="bf16", out="compiled").folder
    assert curve(compiled) == pytest.approx(curve(eager), abs=0.1)


def test_the_next_command_and_a_saved_config_work(command, tuning):
    longer = command("finetune", *flags(tuning | LORA, out="tuned"))[1].splitlines()[-1].split()
    assert json.loads(command(*longer[1:], "--json")[1])["steps"] in (12, 13)
    assert "already finished" in command("finetune", "--config", "tuned", "--out", "tuned")[2]
    assert "use llama_small.finetune" in command("train", "--config", "tuned")[2]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": None}, "needs --model"),
        ({"data": None}, "needs --data"),
        ({"lora_rank": 4}, "without --lora"),
        ({"prompt_field": "q"}, "go together"),
        ({"add_tokens": ["</s>"]}, "already one of the model's special"),
        ({"text_field": "output", "loss_on_prompt": True}, "are for examples"),
        ({"template": "none.json"}, "no file at"),
        ({"lora": True, "tensor_parallel": 2}, "can't be combined"),
    ],
)
def test_a_bad_flag_is_named(command, tuning, changes, message):
    code, _, errors = command("finetune", *flags(tuning | changes))
    assert (code, message in errors) == (2, True)


def test_wandb_gets_the_curves_offline(tuning, monkeypatch):
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("wandb-home").resolve()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    result = run(tuning, wandb="my-project")
    wandb.teardown()
    (log,) = result.folder.glob("wandb/offline-run-*/*.wandb")
    for expected in ("my-project", "validation/loss", repr(result.summary["final_val_loss"])):
        assert expected.encode() in log.read_bytes()


def test_packed_attention_in_bf16_follows_the_librarys_in_fp32_forward_and_backward():
    generator, packed = torch.Generator().manual_seed(0), PackedAttention()
    packed.expect(Packing.of([1, 300, 128, 7]))
    inputs = [
        torch.randn(1, 436, heads, 8, generator=generator).transpose(1, 2).requires_grad_()
        for heads in (6, 2, 2)
    ]
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        output = packed.attend(*(part.to(dtype) for part in inputs)).float()
        results.append([output, *torch.autograd.grad(output, inputs, inputs[0].detach())])
    assert_close(*results, atol=0.08, rtol=0.03)


def test_a_warmup_is_checked_against_the_steps_that_the_examples_give(tuning):
    values = tuning | {"max_steps": None, "max_tokens": 3000}
    steps = run(values).summary["steps"]
    assert steps - 1 > 3000 / (6 * 64), "full rows would give fewer steps"
    assert run(values, warmup=steps - 1).summary["steps"] == steps
    with pytest.raises(UserError, match=f"whole run of {steps} steps"):
        run(values, warmup=steps)


def test_a_grids_test_data_may_hold_overlong_examples(command, tuning):
    records = [*make_examples(200)[-2:], {"instruction": "Go on.", "output": "and on " * 99}]
    values = tuning | {
        "seq_len": 64,
        "seeds": 1,
        "jobs": 1,
        "test_data": write_records("unseen.jsonl", records),
    }
    code, output, errors = command("ablate", "finetune", *flags(values), "--json")
    assert (code, "1 of 3 given examples are longer" in errors) == (0, True)
    assert json.loads(output)["test_scores"]["tokens"]
