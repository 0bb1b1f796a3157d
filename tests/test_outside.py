"""Against real Hub models, llama.cpp and transformers 4: `./run.sh test --all`."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llama_small.api import load
from llama_small.errors import UserError
from llama_small.hub import model_folder, tokenizer_path
from llama_small.tokenizer.alphabets import byte_tokenizer, character_tokenizer
from llama_small.tokenizer.loading import load_tokenizer
from tests.support import logits_of, make_examples, run
from tests.tokenizer import opening_folders
from tests.tokenizer.support import assert_opened_alike, every_kind_of_folder, write_random_model

pytestmark = [pytest.mark.outside, pytest.mark.xdist_group("outside")]
BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is", "  two spaces, 12345 and\n\n\ttabs", "é漢字🙂 isn't <s>"]


def llama_cpp(program, *arguments):
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode()


def their_ids(file, text):
    options = ["--ids", "--no-parse-special", "--no-escape"]
    return json.loads(llama_cpp("llama-tokenize", "-m", file, "-p", text, *options))


def their_greedy_text(file, prompt, count):
    """From the server: on a busy machine, llama-completion exits before it has printed all of its text."""
    command = ["llama-server", "-m", file, "--host", "llama.sock", "-t", "1", "-c", "256", "-fa", "off"]
    with subprocess.Popen([*command, "--jinja", "--no-warmup"], stdin=subprocess.DEVNULL) as server:
        try:
            while ask_server("GET", "/health").get("status") != "ok":
                assert server.poll() is None
                time.sleep(0.05)
            greedy = {"temperature": 0, "n_predict": count}
            if isinstance(prompt, str):
                return ask_server("POST", "/completion", greedy | {"prompt": prompt})["content"]
            answer = ask_server("POST", "/v1/chat/completions", greedy | {"messages": prompt})
            return answer["choices"][0]["message"]["content"]
        finally:
            server.kill()


def ask_server(method, path, body=None):
    with socket.socket(socket.AF_UNIX) as line:
        if line.connect_ex("llama.sock"):
            return {}
        connection = http.client.HTTPConnection("localhost")
        connection.sock = line
        connection.request(method, path, body and json.dumps(body))
        return json.load(connection.getresponse())


def test_smollm2_gives_transformers_logits_greedy_text_and_beams():
    ours = load(BASE, precision="fp32")
    theirs = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    assert [ours.generator.encode(text) for text in TEXTS] == tokenizer(TEXTS).input_ids
    ids = tokenizer(" ".join(TEXTS * 4)).input_ids
    with torch.no_grad():
        assert (logits_of(BASE, ids) - theirs(torch.tensor([ids])).logits[0]).abs().max() < 1e-3
    prompt = tokenizer(TEXTS[0], return_tensors="pt")
    for beams in (1, 3):
        expected = tokenizer.decode(theirs.generate(**prompt, max_new_tokens=20, num_beams=beams)[0])
        assert (
            TEXTS[0] + ours.generate(TEXTS[0], max_new_tokens=20, temperature=0, num_beams=beams) == expected
        )


def test_smollm2_instruct_chats_as_in_transformers():
    turns = ["Name a river.", "The Nile.", "And a mountain? Only its name."]
    chat = [{"role": ["user", "assistant"][n % 2], "content": text} for n, text in enumerate(turns)]
    tokenizer = AutoTokenizer.from_pretrained(INSTRUCT)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32).generate(
        **prompt, max_new_tokens=30
    )
    expected = tokenizer.decode(ids[0, prompt.input_ids.size(1) :], skip_special_tokens=True)
    assert load(INSTRUCT, precision="fp32").generate(chat, temperature=0, max_new_tokens=30) == expected != ""


@pytest.mark.parametrize("name", [BASE, INSTRUCT])
def test_smollm2_is_used_as_stored_and_refuses_the_bytes_that_it_lacks(name):
    folder = tokenizer_path(name)
    tokenizer = load_tokenizer(folder)
    assert tokenizer.definition == (folder / "tokenizer.json").read_text("utf-8")
    assert AutoTokenizer.from_pretrained(name)("\x04").input_ids == []
    with pytest.raises(UserError, match=r"U\+0004"):
        tokenizer.encode("end of\x04transmission")


def test_a_hub_tokenizer_trains_a_new_model_without_its_template(small):
    model = load(run(small, vocab_size=None, tokenizer=INSTRUCT, max_steps=2).folder)
    assert model.stored.architecture.vocab_size == 49152
    assert not model.generator.has_template


@pytest.mark.parametrize(
    ("name", "kind"), [("ours", "f32"), ("ours", "f16"), ("scaled", "f32"), (BASE, "f16")]
)
def test_llama_cpp_tokenizes_alike_and_gives_our_greedy_text(pretrained, name, kind):
    if name == "scaled":
        config = json.loads(
            (folder := shutil.copytree(pretrained / "best", Path(name)) / "config.json").read_text()
        )
        scaling = {
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        }
        folder.write_text(json.dumps(config | {"rope_scaling": {"rope_type": "llama3", **scaling}}))
    model = load(pretrained if name == "ours" else name, precision="fp32")
    model.export_gguf("model.gguf", kind)
    for text in TEXTS:
        assert their_ids("model.gguf", text) == model.generator.encode(text)
    prompt = TEXTS[0] if name == BASE else "The di"
    assert their_greedy_text("model.gguf", prompt, 30) == model.generate(
        prompt, temperature=0, max_new_tokens=30
    )


@pytest.mark.parametrize("kind", ["chars", "bytes"])
def test_llama_cpp_applies_characters_and_bytes_alike(pretrained, kind):
    tokenizer = character_tokenizer("".join(TEXTS)) if kind == "chars" else byte_tokenizer()
    model = load(write_random_model("model", pretrained, tokenizer), precision="fp32")
    model.export_gguf("model.gguf", "f32")
    text = " a0".join(TEXTS) if kind == "bytes" else "".join(TEXTS)
    assert their_ids("model.gguf", text) == model.generator.encode(text)
    if kind == "chars":  # Random bytes are not text.
        ours = model.generate(TEXTS[0], temperature=0, max_new_tokens=20)
        assert their_greedy_text("model.gguf", TEXTS[0], 20) == ours != ""


@pytest.mark.skipif("TRANSFORMERS_4" not in os.environ, reason="needs the folder that .ci/run installs")
def test_transformers_4_opens_every_kind_of_folder(pretrained):
    folders = every_kind_of_folder(pretrained)
    environment = os.environ | {"PYTHONPATH": os.environ["TRANSFORMERS_4"]}
    script = [sys.executable, "-P", opening_folders.__file__]
    version, *opened = json.loads(subprocess.check_output([*script, *folders], env=environment))
    assert version.startswith("4.57.")
    for folder, theirs in zip(folders, opened, strict=True):
        assert_opened_alike(folder, theirs)


def test_q8_0_is_about_half_of_f16_and_starts_alike():
    model = load(BASE, precision="fp32")
    model.export_gguf("model.gguf", "q8_0")
    assert (
        Path("model.gguf").stat().st_size < 0.56 * (model_folder(BASE) / "model.safetensors").stat().st_size
    )
    assert their_greedy_text("model.gguf", "1, 2, 3, 4,", 9) == " 5, 6, 7,"


def test_llama_cpp_prompts_a_fine_tune_through_its_template(tuning):
    model = load(run(tuning, max_steps=100).folder, precision="fp32")
    model.export_gguf("model.gguf", "f32")
    chat = [{"role": "user", "content": make_examples(1)[0]["instruction"]}]
    (ours,) = model.complete([chat], temperature=0)
    assert ours.ending == "end"
    assert their_greedy_text("model.gguf", chat, 40).strip() == ours.text.strip()
