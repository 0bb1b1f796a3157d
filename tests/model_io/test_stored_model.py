"""Other people's models, made here by transformers."""

import json
import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

from llama_small.api import load, train
from llama_small.config.generation_settings import GenerationSettings
from llama_small.config.settings import Settings
from llama_small.errors import UserError
from llama_small.locations import is_hub_name
from llama_small.training.request import Request
from tests.support import curve, logits_of, make_documents, run

LLAMA_3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
IDS = [n * 7 % 300 for n in range(96)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Sharded, tied, in bf16, with grouped queries, Llama 3's RoPE, spare rows and a byte-level tokenizer."""
    folder, pieces = tmp_path_factory.mktemp("foreign"), tokenizers.ByteLevelBPETokenizer()
    pieces.train_from_iterator(
        make_documents(30), vocab_size=330, special_tokens=["<|endoftext|>"], show_progress=False
    )
    fast = tokenizers.Tokenizer.from_str(pieces.to_str())
    PreTrainedTokenizerFast(tokenizer_object=fast, eos_token="<|endoftext|>").save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    rope = {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA_3}
    config = LlamaConfig(
        **shape, vocab_size=336, num_key_value_heads=2, tie_word_embeddings=True, max_position_embeddings=256,
        rope_parameters=rope, initializer_range=0.3, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    torch.manual_seed(0)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="20KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


@pytest.fixture
def foreign(original):
    return Path(shutil.copytree(original, "foreign"))


def configure(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def their_logits(folder):
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([IDS])).logits[
            0
        ]


@pytest.mark.parametrize("type_key", [None, "rope_type", "type"])
def test_new_and_old_spellings_give_transformers_logits(foreign, type_key):
    expected = their_logits(foreign)
    if type_key:
        configure(foreign, rope_parameters=None, rope_theta=500, rope_scaling={type_key: "llama3", **LLAMA_3})
    assert_close(logits_of(foreign, IDS), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "qwen2"}, "qwen2"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"head_dim": 16}, "k_proj.weight of shape"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "yarn"),
        ({"sliding_window": 64}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"something_new": 2}, "something_new"),
        ({"hidden_size": None}, "lacks 'hidden_size'"),
        ({"num_hidden_layers": 3}, "lacks the weight layers.2"),
        ({"intermediate_size": 65}, r"down_proj.weight of shape \[32, 64\]"),
    ],
)
def test_what_we_would_get_wrong_is_refused_by_name(foreign, changes, named):
    configure(foreign, **changes)
    with pytest.raises(UserError, match=named):
        load(foreign).generate()


def test_a_tied_model_may_store_its_head_but_not_another_one(pretrained):
    folder = Path(shutil.copytree(pretrained / "best", "tied"))
    configure(folder, tie_word_embeddings=True)
    with pytest.raises(UserError, match="its head is not its embedding"):
        load(folder).generate()
    weights = load_file(pretrained / "best" / "model.safetensors")
    save_file(
        weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()},
        folder / "model.safetensors",
    )
    assert_close(logits_of(folder, IDS), their_logits(folder), atol=1e-3, rtol=0)


def test_pickles_and_files_outside_the_folder_are_never_opened(foreign):
    (foreign / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(UserError, match="in its own folder"):
        load(foreign)
    (foreign / "model.safetensors.index.json").rename(foreign / "pytorch_model.bin")
    with pytest.raises(UserError, match="never loaded"):
        load(foreign)


@pytest.mark.parametrize(
    "template", ["{{ cycler.__init__.__globals__.os.mkdir('escaped') }}", "{{ messages.pop() }}", "{% if %}"]
)
def test_a_chat_template_runs_in_a_sandbox(foreign, template):
    (foreign / "chat_template.jinja").write_text(template)
    with pytest.raises(UserError, match="chat template"):
        load(foreign).generate("hello")
    assert not Path("escaped").exists()


def test_a_mistyped_path_is_not_a_hub_name():
    Path("models").mkdir()
    assert is_hub_name("owner/model-1.5@main")
    assert not any(
        map(is_hub_name, ["runs/mien", "models/x", "./a/b", "/a/b", "a/b/c", "a", "a/tokenizer.json"])
    )


def test_a_hub_name_opens_from_the_download_cache(foreign, monkeypatch):
    repository, commit = Path("hub/models--owner--model").resolve(), "a" * 40
    shutil.copytree(foreign, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert load("owner/model").generate("The") == load(foreign).generate("The")
    with pytest.raises(UserError, match="the Hub didn't give it"):
        load("owner/other")


def test_going_on_from_a_foreign_model_starts_at_its_loss_and_keeps_its_form(foreign, small):
    kept = {name: small[name] for name in ("data", "cache_dir", "precision", "compile", "device")}
    Path("val.txt").write_text(" ".join(make_documents(3, seed=5)))
    values = kept | {
        "init_from": "foreign",
        "val_data": "val.txt",
        "seq_len": 32,
        "batch_size": 8,
        "max_steps": 10,
    }
    result = train(**values)
    first, last = curve(result.folder, "val_loss")
    expected = AutoModelForCausalLM.from_pretrained(foreign, dtype=torch.float32)
    data = Request.of(Settings.of(**values)).open_data()
    (batch,) = data.validation_sets[0].batches(32, 1 << 20)
    inputs, targets = (torch.from_numpy(part) for part in batch[:2])
    loss = torch.nn.functional.cross_entropy(expected(inputs).logits.flatten(0, 1), targets.flatten())
    assert last < first == pytest.approx(loss.item(), abs=1e-4)
    assert_close(logits_of(result.folder, IDS), their_logits(result.folder / "best"), atol=1e-3, rtol=0)
    assert json.loads((result.folder / "best/config.json").read_text())["max_position_embeddings"] == 256
    assert train(result.folder / "config.json").folder == result.folder
    for changes in ({"dim": 64}, {"vocab_size": 500}, {"recipe": "fast"}, {"preset": "base"}):
        with pytest.raises(UserError, match=r"[dD]rop"):
            train(**values | changes)


def test_the_defaults_for_going_on_dont_wreck_our_own_model(pretrained, small):
    kept = {name: small[name] for name in ("data", "cache_dir", "precision", "compile", "device")}
    losses = curve(train(**kept, init_from=str(pretrained), max_steps=4, eval_every=1).folder, "val_loss")
    assert max(losses) < losses[0] + 0.01


def test_a_tokenizer_json_trains_a_model_that_transformers_tokenizes_alike(foreign, small):
    Path("alone").mkdir()
    folder = run(small, vocab_size=None, tokenizer=shutil.copy(foreign / "tokenizer.json", "alone")).folder
    text = " Two  spaces\n🙂 é"
    assert (
        load(folder).generator.encode(text) == AutoTokenizer.from_pretrained(folder / "best")(text).input_ids
    )


def test_heads_of_their_own_size_and_generation_defaults_in_the_config_open(foreign, small):
    config = LlamaConfig.from_pretrained(foreign, head_dim=12)
    for shard in foreign.glob("model*"):
        shard.unlink()
    LlamaForCausalLM(config).save_pretrained(foreign)
    configure(foreign, max_length=256, temperature=0.6)
    assert_close(logits_of(foreign, IDS), their_logits(foreign), atol=1e-3, rtol=0)
    theirs = AutoModelForCausalLM.from_pretrained(foreign)
    ours = load(foreign, precision="fp32")
    prompt = ours.generator.encode("The")
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
    updates = ours.generator.stream(["The"], GenerationSettings(max_new_tokens=8, temperature=0))
    assert [update.token for update in updates] == expected.tolist()
