"""Tokenizers as other people make them, and texts that are hard on any."""

import dataclasses
import io
import json
from pathlib import Path

import torch
from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer

from llama_small.config.model_config import config_of
from llama_small.model_io.stored_model import StoredModel
from llama_small.model_io.writing import write_model
from llama_small.tokenizer.alphabets import byte_tokenizer, character_tokenizer
from llama_small.tokenizer.chat import Chat
from llama_small.tokenizer.interface import SPACE
from llama_small.tokenizer.loading import as_json, load_tokenizer
from llama_small.tokenizer.sentence_piece import SentencePiece
from llama_small.tokenizer.templates import turn_template
from tests.support import logits_of, make_documents, random_model
from tests.tokenizer.opening_folders import BATCH, CHAT

CODE = Path(io.__file__).read_text() + "def f(x):\n        return x\n" * 50 + "漢字仮名" * 200
FRAGMENTS = [
    *[" ", "  ", "    ", "\n", "\t", "\r\n", "\0", "\u2585", "\ufffd", "\u0301"],
    *["<s>", "</s>", "<unk>", "<0x41>", "<mask>", "🙂", "The", "é"],
]
texts = st.lists(
    st.sampled_from(FRAGMENTS) | st.text(st.characters(codec="utf-8", exclude_characters=SPACE))
).map("".join)


def foreign_tokenizer(**options):
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([*make_documents(50), *CODE.splitlines()]),
        model_writer=model,
        vocab_size=500,
        character_coverage=1,
        minloglevel=2,
        **options,
    )
    return SentencePiece(model.getvalue())


def write_files(folder, files):
    """Each is bytes, text, or a value for JSON."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        content = content if isinstance(content, bytes | str) else json.dumps(content)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def write_random_model(name, shaped_like, tokenizer):
    shape = dataclasses.replace(StoredModel(str(shaped_like)).architecture, vocab_size=tokenizer.vocab_size)
    write_model(Path(name), config_of(shape, {}), tokenizer, random_model(shape).state_dict(), {})
    return name


def every_kind_of_folder(run_folder):
    tuned = as_json(load_tokenizer(run_folder / "best")).with_tokens(["<x>"])
    tuned = dataclasses.replace(tuned, generation_config={"do_sample": True, "temperature": 0.6})
    tokenizers = {
        "chars": character_tokenizer("".join(BATCH)),
        "bytes": byte_tokenizer(),
        "tuned": tuned.with_template(turn_template(adds_bos=True)),
        "no start, no unknown": dataclasses.replace(
            byte_tokenizer(),
            definition=json.dumps(json.loads(byte_tokenizer().definition) | {"post_processor": None}),
            roles={"eos_token": "</s>"},
        ),
    }
    made = [write_random_model(name, run_folder, tokenizer) for name, tokenizer in tokenizers.items()]
    return [str(run_folder / "best"), *made]


def assert_opened_alike(folder, theirs):
    ours = load_tokenizer(Path(folder))
    for text, ids, logits in zip(BATCH, theirs["ids"], theirs["last_logits"], strict=True):
        assert ids == [*ours.opening, *ours.encode(text)]
        torch.testing.assert_close(torch.tensor(logits), logits_of(folder, ids)[-1], atol=1e-3, rtol=0)
    assert theirs["texts"] == BATCH
    assert theirs["chat"] == (Chat(ours).prompt(CHAT) if as_json(ours).chat_template else None)
