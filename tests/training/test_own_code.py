"""A researcher's variant, optimizer, scheduler and loss, and edits to our source."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from llama_small.api import load
from llama_small.config.generation_settings import GenerationSettings
from llama_small.config.own_code import OwnCode
from llama_small.errors import UserError
from llama_small.generation.batching import generate
from llama_small.generation.decoder import Decoder
from llama_small.model.building import model_with
from llama_small.model.llama import SwiGLU
from llama_small.recipes import RECIPES
from tests.support import (
    ROOT,
    curve,
    final_bytes,
    flags,
    load_model,
    logits_of,
    make_documents,
    make_trainer,
    run,
    stop_after,
)

IDEAS = ROOT / "experiments/ideas.py"
MINE = """
import torch
import torch.nn.functional as F
from torch import nn

def nothing(model):
    pass

def hooked(model):
    model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: 5 * output)

def replaced_forward(model):
    mlp = model.layers[1].mlp
    mlp.forward = lambda x: 5 * type(mlp).forward(mlp, x)

class Shifted(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp, self.gate, self.dropout = mlp, nn.Parameter(torch.zeros(1, 1, 1)), nn.Dropout(0.1)
        self.register_buffer("signs", torch.randn(32).sign())

    def forward(self, x):
        return self.dropout(self.mlp(x)) + self.gate * self.signs * F.pad(x, (0, 0, 1, -1))

def shifted(model):
    model.layers[0].mlp = Shifted(model.layers[0].mlp)

def capped(model):
    model.lm_head.register_forward_hook(lambda module, inputs, logits: 3 * (logits / 3).tanh())

class Recurrent(nn.GRU):
    def forward(self, x, rope, attend):
        return super().forward(x)[0]

def recurrent(model):
    model.layers[0].self_attn = Recurrent(32, 32, batch_first=True)

def deeper(model):
    model.layers.append(type(model.layers[0])(model.architecture))

def unsaved_signs(model):
    signs = torch.randn(32).sign()
    model.embed_tokens.register_forward_hook(lambda module, inputs, x: x * signs)

def looped(model):
    model.layers[1] = model.layers[0]

def derived(model):
    scale = 1 + 99 * model.embed_tokens.weight.std().item()
    model.norm.register_forward_hook(lambda module, inputs, x: x * scale)

class Counting(torch.optim.SGD):
    steps = 0

    def step(self):
        self.steps += 1
        self.param_groups[0]["lr"] /= self.steps
        super().step()

def peeking(model):
    model.norm.register_forward_hook(lambda module, inputs, x: x.roll(-1, 1))

def mistaken(model):
    model.layers[0].attention.scale = 2

def mean_loss(logits, targets):
    return F.cross_entropy(logits, targets)

def heavy_z_loss(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none") + 0.1 * logits.logsumexp(-1).square()

def matrices_only(parameters, lr):
    return torch.optim.SGD([p for p in parameters if p.ndim == 2], lr)

def negative(progress):
    return 0.5 - progress
"""
QK_NORM_EDIT = {
    "        self.o_proj = ": "        self.qk_norm = RMSNorm(self.head_dim, 1e-6)\n        self.o_proj = ",
    "rotate(q, rope), rotate(k, rope)": "rotate(self.qk_norm(q), rope), rotate(self.qk_norm(k), rope)",
}


@pytest.fixture(autouse=True)
def _mine(_own_folders):
    Path("mine.py").write_text(MINE)


def check_agreement_with_a_plain_forward_pass(values, variant="none"):
    """Of training's validation, `evaluate` and `generate`."""
    text = " ".join(make_documents(2, seed=5))
    Path("val.txt").write_text(text)
    result = run(values, variant=variant, val_data="val.txt", max_steps=30)
    model, tokenizer = load_model(result.folder, variant)
    ids = torch.tensor([tokenizer.bos_id, *tokenizer.encode(text), tokenizer.eos_id])
    with torch.no_grad():
        logits = torch.cat([model.logits(model(part[None]))[0] for part in ids[:-1].split(16)])
        greedy = ids[:4].tolist()
        while len(greedy) < 16 and greedy[-1] != tokenizer.eos_id:
            greedy.append(int(model.logits(model(torch.tensor([greedy])))[0, -1].argmax()))
    loss = pytest.approx(F.cross_entropy(logits, ids[1:]).item(), abs=1e-4)
    opened = load(result, variant=variant, precision="fp32")
    assert result.summary["best_val_loss"] == loss
    assert opened.evaluate("val.txt").loss == loss
    decoder = Decoder(opened.generator.predictor, [greedy])
    with torch.inference_mode():
        assert_close(decoder.logits()[0], logits_of(result.folder, greedy, variant)[-1], atol=1e-4, rtol=0)
    settings = GenerationSettings(temperature=0, max_new_tokens=12)
    updates = generate(opened.generator.predictor, tokenizer, [greedy[:4]], settings)
    assert [update.token for update in updates] == greedy[4:]
    return result


@pytest.mark.parametrize(
    "variant",
    [
        f"{IDEAS}:qk_norm",
        f"{IDEAS}:squared_relu",
        "mine:shifted",
        "mine:capped",
        "mine:recurrent",
        "mine:deeper",
    ],
)
def test_training_evaluating_and_generating_follow_a_variant(small, variant):
    check_agreement_with_a_plain_forward_pass(small, variant)


def test_they_follow_an_edit_to_the_source_too_and_never_report_the_unedited_result(small):
    stock = run(small, out="stock").summary["best_val_loss"]
    shutil.copytree(ROOT / "llama_small", "fork/llama_small")
    source = Path("fork/llama_small/model/llama.py")
    for old, new in QK_NORM_EDIT.items():
        source.write_text(source.read_text().replace(old, new))
    script = f"""
import sys
sys.path[:0] = ["fork", {str(ROOT)!r}]
from tests.training.test_own_code import *
values = {small!r}
with pytest.raises(UserError, match="model/llama.py changed after it began"):
    run(values, out="stock")
assert run(values).summary["best_val_loss"] != {stock}
result = check_agreement_with_a_plain_forward_pass(values | {{"out": "edited"}})
assert load_model(result.folder)[0].layers[0].self_attn.qk_norm.weight.std() > 0
with pytest.raises(UserError, match="plain LLaMA"):
    load(result).export_gguf("edited.gguf")
with pytest.raises(UserError, match="only a plain LLaMA"):
    run(values, tensor_parallel=2)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    with pytest.raises(UserError, match=r"edited model/llama\.py"):
        load("edited")


def test_a_variant_that_changes_nothing_gives_the_plain_models_losses(small):
    assert curve(run(small, variant="mine.py:nothing").folder) == curve(run(small).folder)


@pytest.mark.parametrize("variant", ["mine.py:hooked", "mine.py:replaced_forward"])
def test_compiled_code_is_not_reused_for_a_block_that_a_variant_changed(small, variant, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    values = small | {"recipe": "llama", "max_steps": 2, "log_every": 1}
    plain = curve(run(values, compile=True).folder)
    compiled = curve(run(values, variant=variant, compile=True, out="compiled").folder)
    assert compiled == pytest.approx(curve(run(values, variant=variant).folder), abs=1e-6)
    assert compiled != pytest.approx(plain, abs=1e-5)


def test_a_new_module_keeps_its_own_first_values(small):
    trainer, _, _ = make_trainer(small | {"variant": "mine.py:shifted"})
    assert trainer.weights["layers.0.mlp.gate"].item() == 0


@pytest.mark.parametrize("most_logits", [1 << 25, 20_000])
@pytest.mark.parametrize("as_edit", [False, True])
def test_a_term_added_to_the_loss_reaches_the_gradient(small, as_edit, most_logits, monkeypatch):
    monkeypatch.setattr("llama_small.model.fused_loss.CPU_CHUNK_LOGITS", most_logits)
    loss = OwnCode("mine.py:heavy_z_loss").function
    if as_edit:
        monkeypatch.setattr("llama_small.training.experiment.token_loss", loss)
    trainer, batches, _ = make_trainer(small | ({} if as_edit else {"loss": "mine.py:heavy_z_loss"}), 3)
    model = model_with(trainer.plan.architecture, trainer.weights)
    inputs, targets = map(torch.from_numpy, batches(0)[:2])
    expected = loss(model.logits(model(inputs)).flatten(0, 1), targets.flatten()).mean()
    expected.backward()
    assert_close(trainer.accumulate_gradients(batches(0))[0], expected)
    assert_close(trainer.gradients(), {name: weight.grad for name, weight in model.named_parameters()})


def test_validation_is_plain_cross_entropy_whatever_is_trained_on(small):
    check_agreement_with_a_plain_forward_pass(small | {"loss": "mine.py:heavy_z_loss"})


def test_a_torch_optimizer_takes_the_steps_that_it_takes_alone(small):
    trainer, batches, _ = make_trainer(
        small | {"optimizer": "torch.optim:RMSprop", "recipe": "llama", "clip": 0}
    )
    model = model_with(trainer.plan.architecture, {name: w.clone() for name, w in trainer.weights.items()})
    optimizer = torch.optim.RMSprop(model.parameters(), trainer.plan.lr / 2)
    for step in range(3):
        inputs, targets = map(torch.from_numpy, batches(step)[:2])
        F.cross_entropy(model.logits(model(inputs)).flatten(0, 1), targets.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        trainer.train_step(batches(step), lr_scale=0.5)
    assert_close(
        trainer.weights, {name: w.detach() for name, w in model.named_parameters()}, atol=2e-4, rtol=0
    )


def test_the_optimizer_and_the_first_weights_are_chosen_apart(small):
    runs = {
        (r, o): run(small, recipe=r, optimizer=o, log_every=1) for r in RECIPES for o in ("muon", "adamw")
    }
    for recipe in RECIPES:
        with_muon, with_adamw = (curve(runs[recipe, name].folder) for name in ("muon", "adamw"))
        assert with_muon[0] == with_adamw[0]
        assert with_muon[-1] != with_adamw[-1]


def test_an_own_scheduler_shapes_the_learning_rate_after_warmup(small):
    folder = run(small, scheduler=f"{IDEAS}:one_minus_sqrt", lr=0.01, warmup=2, log_every=1).folder
    assert curve(folder, "lr") == pytest.approx(
        [0.005, 0.01, *(0.01 * (1 - (n / 10) ** 0.5) for n in range(10))]
    )


@pytest.mark.parametrize("optimizer", [f"{IDEAS}:Lion", "torch.optim:AdamW"])
def test_own_code_resumes_exactly(small, optimizer):
    values = small | {"variant": "mine.py:shifted", "optimizer": optimizer, "loss": f"{IDEAS}:z_loss"}
    stop_after(5, values | {"out": "broken"})
    assert final_bytes(run(values, out="broken").folder) == final_bytes(run(values, out="unbroken").folder)


@pytest.mark.parametrize("lora", [False, True])
def test_a_fine_tune_takes_a_variant_and_keeps_its_examples_apart(tuning, lora):
    values = tuning | {"variant": "mine.py:shifted", "lora": lora, "lr": 0.03}
    folder = run(values).folder
    model, _ = load_model(folder / "checkpoints/step-6", "mine.py:shifted")
    assert model.layers[0].mlp.gate.item() != 0
    assert_close(model.state_dict(), load_model(folder / "final", "mine.py:shifted")[0].state_dict())

    trainer, _, data = make_trainer(values | {"model": str(folder / "final")})
    (batch,) = data.validation_sets[0].batches(64, 1 << 20)
    losses = []
    for inputs, targets, length in zip(*batch, strict=True):
        logits = model.logits(model(torch.from_numpy(inputs[None, :length])))[0]
        losses.append(F.cross_entropy(logits, torch.from_numpy(targets[:length]), reduction="sum").item())
    assert trainer.validate().whole.loss == pytest.approx(sum(losses) / (batch.targets >= 0).sum(), abs=1e-4)


def test_a_variants_model_opens_only_when_it_is_named_and_is_no_llama_to_others(command, small):
    best = run(small, variant="mine.py:hooked").folder / "best"
    assert "pass --variant mine.py:hooked" in command("generate", best, "--prompt", "The")[2]
    assert "pass --variant mine.py:hooked" in command("export", best, "--gguf", "a.gguf")[2]
    assert command("generate", best, "--prompt", "The", "--variant", "mine.py:hooked")[0] == 0
    assert str(Path.cwd()) not in (best / "config.json").read_text() + (best / "README.md").read_text()
    for loader in (AutoModelForCausalLM, LlamaForCausalLM):
        with pytest.raises((ValueError, KeyError), match="llama_small"):
            loader.from_pretrained(best)


def test_the_source_is_part_of_the_experiment_and_is_copied_into_the_run(command, small):
    Path("outer.py").write_text("import mine\n\ndef variant(model):\n    mine.hooked(model)\n")
    first = run(small, variant="outer.py:variant")
    assert (first.folder / "source/variant/mine.py").read_text() == MINE
    shutil.copytree(first.folder / "source/variant", "moved")
    assert run(small, variant="moved/outer.py:variant").folder == first.folder
    Path("mine.py").write_text(MINE.replace("5 * output", "2 * output"))
    assert run(small, variant="outer.py:variant").summary["best_val_loss"] != first.summary["best_val_loss"]
    errors = command("train", *flags(small, variant="outer.py:variant", out=first.folder))[2]
    assert "What differs: the source of --variant" in errors


def test_python_takes_the_functions_themselves(small):
    result = run(small, optimizer=torch.optim.SGD)
    assert (
        json.loads((result.folder / "config.json").read_text())["settings"]["optimizer"]
        == "torch.optim.sgd:SGD"
    )
    with pytest.raises(UserError, match="define it at the top of a file"):
        run(small, variant=lambda model: None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--variant mine.py:mistaken", "model.layers[0].attention.scale = 2"),
        ("--variant mine.py:peeking", "sees later tokens"),
        ("--variant mine.py:derived", "when it is opened again"),
        ("--optimizer mine.py:Counting", "would resume with other steps"),
        ("--variant mine.py:absent", "no function or class absent"),
        ("--variant nowhere.py:idea", "no file at nowhere.py"),
        ("--optimizer no.such.module:Adam", "there is no module"),
        ("--loss mine.py:mean_loss", "a loss for each token"),
        ("--scheduler mine.py:negative", "no share of the learning rate"),
        ("--variant mine.py:nothing --fsdp", "--fsdp splits the weights"),
        ("--optimizer torch.optim:SGD --tensor-parallel 2", "--tensor-parallel splits the weights"),
    ],
)
def test_a_mistake_comes_out_before_any_work(command, small, arguments, message):
    code, _, errors = command("train", *flags(small, cache_dir="fresh"), *arguments.split())
    assert (code, message in errors, Path("fresh").exists()) == (2, True, False)


def test_a_parameter_that_no_optimizer_owns_is_an_error(small):
    with pytest.raises(UserError, match=r"no optimizer owns the parameter layers\.0\.input_layernorm"):
        run(small, optimizer="mine.py:matrices_only")


@pytest.mark.parametrize("variant", ["mine.py:unsaved_signs", "mine.py:looped"])
def test_a_variants_model_goes_on_under_another_seed_with_lora_and_added_tokens(small, tuning, variant):
    base = str(run(small, variant=variant).folder)
    Path("val.jsonl").write_text("".join(Path(tuning["data"]).read_text().splitlines(keepends=True)[:9]))
    values = tuning | {"model": base, "val_data": "val.jsonl", "lora": True, "add_tokens": ["Say "]}
    result = run(values, variant=variant, seed=1)
    scores = load(result, variant=variant, precision="fp32").evaluate("val.jsonl")
    assert scores.loss == pytest.approx(result.summary["best_val_loss"], abs=1e-4)


def test_a_run_is_not_extended_by_other_code(command, small):
    folder = run(small, variant="mine.py:hooked").folder
    Path("mine.py").write_text(MINE.replace("5 * output", "2 * output"))
    assert "the code of --variant has changed" in command("train", "--extend", folder, "--max-steps", 20)[2]


def test_a_variant_that_patches_a_class_is_refused(small, monkeypatch):
    monkeypatch.setattr(SwiGLU, "forward", SwiGLU.forward)  # This undoes the patch afterwards.
    Path("patch.py").write_text(
        "def off(model):\n    type(model.layers[0].mlp).forward = lambda self, x: x\n"
    )
    with pytest.raises(UserError, match="every other model"):
        run(small, variant="patch.py:off")
