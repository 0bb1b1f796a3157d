"""Other people's tokenizer folders, against transformers."""

import hashlib
import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, processors
from transformers import AutoTokenizer, GenerationConfig

from llama_small.errors import UserError
from llama_small.tokenizer.chat import Chat
from llama_small.tokenizer.loading import as_json, load_tokenizer
from llama_small.tokenizer.templates import turn_template
from tests.support import ROOT
from tests.tokenizer.support import foreign_tokenizer, write_files

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content + eos_token }} {% endfor %}"
)
CHAT = [{"role": role, "content": "The <mask> of  two"} for role in ("user", "assistant", "user")]
TEXTS = ["The file", " leading,  two\n🙂 <mask>s ", ""]
LLAMA = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE}
DECODER = {500: {"content": "<|end|>", "special": True}, 501: {"content": "<|turn|>", "special": True}}
ADDED = {"eos_token": "<|end|>", "added_tokens_decoder": DECODER}
BASES = {"<s>": 0, "</s>": 1, "A": 2, "C": 3, "G": 4, "T": 5, "[END]": 6}


@pytest.fixture(scope="module")
def llama():
    return foreign_tokenizer(model_type="bpe", byte_fallback=True, user_defined_symbols=["<mask>"])


def with_normalized_markers(tokenizer):
    definition = json.loads(tokenizer.definition)
    for token in definition["added_tokens"]:
        token["normalized"] = True
    return definition


def bases(special=(), template=None):
    tokenizer = Tokenizer(models.BPE(BASES, []))
    tokenizer.add_special_tokens(list(special))
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(template, None, list(BASES.items()))
    return tokenizer.to_str()


def assert_as_in_transformers(folder, texts=TEXTS):
    """Also for the folder that we write from it."""
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    written = write_files("written", ours.files(1000))
    assert load_tokenizer(written).fingerprint == ours.fingerprint
    for oracle in [theirs, AutoTokenizer.from_pretrained(written)]:
        assert ours.eos_id == oracle.eos_token_id
        assert [[*ours.opening, *ours.encode(text)] for text in texts] == oracle(texts).input_ids
        if theirs.chat_template:
            assert Chat(ours).prompt(CHAT) == oracle.apply_chat_template(CHAT).input_ids
    return ours


@pytest.mark.parametrize(
    "options", [{}, {"legacy": True}, {"add_prefix_space": False}, {"add_bos_token": False}], ids=str
)
def test_the_llama_class_finds_normalized_markers(llama, options):
    files = {"tokenizer.json": with_normalized_markers(llama), "tokenizer_config.json": LLAMA | options}
    ours = assert_as_in_transformers(write_files("theirs", files))
    assert Chat(ours).prompt(CHAT).count(2) == 3


def test_our_template_ends_a_response_with_the_end_token_whatever_the_class(llama):
    base = load_tokenizer(write_files("theirs", {"tokenizer.json": with_normalized_markers(llama)}))
    tuned = base.with_template(turn_template(adds_bos=True))
    ids = Chat(tuned).prompt(CHAT)
    assert ids.count(2) == 1
    oracle = AutoTokenizer.from_pretrained(write_files("written", tuned.files(1000)))
    assert ids == oracle.apply_chat_template(CHAT, add_generation_prompt=True).input_ids


@pytest.mark.parametrize(
    ("config", "files"),
    [
        (ADDED, {}),
        (ADDED | {"legacy": True, "add_bos_token": True}, {}),
        (ADDED | {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}, {}),
        (
            {"eos_token": "</s>"},
            {
                "added_tokens.json": {"<|turn|>": 501, "<|end|>": 500},
                "special_tokens_map.json": {"eos_token": {"content": "<|end|>"}},
            },
        ),
    ],
    ids=["in the config", "legacy", "another class", "in older files"],
)
def test_tokens_added_beside_a_lone_sentencepiece_model_are_used(llama, config, files):
    files = files | {"tokenizer.model": llama.model, "tokenizer_config.json": LLAMA | config}
    ours = assert_as_in_transformers(write_files("theirs", files))
    assert ours.stop_ids == {500}
    assert Chat(ours).prompt(CHAT).count(501) == 3


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"added_tokens.json": {"<|end|>": 507}}, "id 507, but the vocabulary puts it at 500"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {500: {}}}}, "not in transformers' format"),
    ],
)
def test_added_tokens_that_cannot_be_used_are_refused(llama, files, said):
    with pytest.raises(UserError, match=said):
        load_tokenizer(write_files("theirs", files | {"tokenizer.model": llama.model}))


@pytest.mark.parametrize(
    ("definition", "config", "before_a_document"),
    [
        (bases(["<s>", "</s>"]), {}, "</s>"),
        (bases(["<s>", "</s>"]), {"add_bos_token": True}, "</s>"),
        (bases(["<s>", "</s>"], "<s> $A"), {"add_bos_token": False}, "<s>"),
        (bases(["</s>", "[END]"], "[END] $A"), {}, "[END]"),
        (bases(), {"eos_token": "[END]"}, "[END]"),
    ],
    ids=["none", "only in the config", "against the config", "not the start token", "only in the vocabulary"],
)
def test_the_post_processor_decides_how_a_document_starts(definition, config, before_a_document):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"} | config
    folder = write_files("theirs", {"tokenizer.json": definition, "tokenizer_config.json": config})
    assert assert_as_in_transformers(folder, ["GATTACA"]).bos_id == BASES[before_a_document]


def test_usual_tokens_are_found_without_a_config_and_a_prompt_gets_no_end_token():
    ours = load_tokenizer(write_files("theirs", {"tokenizer.json": bases(template="<s> $A </s>")}))
    assert (ours.opening, ours.encode("CAT"), ours.eos_id) == ([0], [3, 2, 5], 1)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(("stops", "expected"), [(0, {0, 2}), ([2, 7, 9], {2, 7, 9}), (None, {2})])
def test_stops_are_read_for_either_kind_of_tokenizer(llama, file, stops, expected):
    folder = write_files("theirs", {"tokenizer.model": llama.model, file: {"eos_token_id": stops}})
    assert load_tokenizer(folder).stop_ids == as_json(load_tokenizer(folder)).stop_ids == expected
    assert load_tokenizer(write_files(folder, {"tokenizer.json": llama.definition})).stop_ids == expected
    assert load_tokenizer(folder).for_new_model().stop_ids == {2}


def test_a_fine_tune_keeps_the_sampling_defaults_and_a_new_model_does_not(llama):
    defaults = {"do_sample": True, "temperature": 0.6, "eos_token_id": 7}
    files = {"tokenizer.model": llama.model, "generation_config.json": defaults}
    base = load_tokenizer(write_files("theirs", files))
    tuned = as_json(base).with_tokens(["<x>"]).with_template(TEMPLATE)
    kept = GenerationConfig.from_pretrained(write_files("written", tuned.files(16)))
    assert (kept.do_sample, kept.temperature, kept.eos_token_id) == (True, 0.6, [2, 7])
    for tokenizer in (base, tuned):
        assert "generation_config.json" not in tokenizer.for_new_model().files(16)


def test_stored_runs_keep_the_fingerprints_that_they_recorded():
    stored = ROOT / "tests/stored/release-0.1.0"
    for run in [stored / "finished", stored / "tuning", *stored.glob("runs/*")]:
        recorded = json.loads((run / "config.json").read_text())["fingerprints"]["tokenizer"]
        assert load_tokenizer(next(run.glob("checkpoints/*"))).fingerprint[:24] == recorded


def test_a_config_that_repeats_the_vocabulary_leaves_the_fingerprint_alone(llama):
    config = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": {2: {"content": "</s>"}}}
    folder = write_files("theirs", {"tokenizer.model": llama.model, "tokenizer_config.json": config})
    assert load_tokenizer(folder).fingerprint == hashlib.sha256(llama.model).hexdigest()


@pytest.mark.parametrize("end", ["<EOS>", "[SEP]"])
def test_a_home_made_tokenizers_end_token_is_recognised(end):
    made = Tokenizer(models.WordLevel({"a": 0, "[UNK]": 1}, unk_token="[UNK]"))
    made.add_special_tokens([end])
    made.save("tokenizer.json")
    assert load_tokenizer(Path("tokenizer.json")).eos_id == made.token_to_id(end)
