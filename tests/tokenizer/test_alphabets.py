import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from llama_small.tokenizer.alphabets import byte_tokenizer, character_tokenizer
from llama_small.tokenizer.chat import Chat
from llama_small.tokenizer.interface import SPACE
from llama_small.tokenizer.loading import load_tokenizer
from tests.tokenizer.support import FRAGMENTS, texts, write_files

TEXT = "".join(FRAGMENTS) + SPACE
BOTH = pytest.mark.parametrize("ours", [character_tokenizer(TEXT), byte_tokenizer()], ids=["chars", "bytes"])
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


@given(batch=st.lists(texts | st.just(SPACE), max_size=4))
def test_there_is_one_token_for_each_character_or_byte_as_in_the_library(batch):
    characters = character_tokenizer("".join(batch))
    assert characters.vocab_size == 3 + len(set("".join(batch)))
    for ours, units in [(characters, str), (byte_tokenizer(), str.encode)]:
        theirs = tokenizers.Tokenizer.from_str(ours.definition)
        theirs.encode_special_tokens = True
        for text, ids in zip(batch, ours.encode_batch(batch), strict=True):
            assert len(ids) == len(units(text))
            assert [1, *ids] == theirs.encode(text).ids
            assert ours.decode(ids.tolist()) == text


@BOTH
def test_its_folder_reopens_here_and_in_transformers(ours):
    folder = write_files("model", ours.files(1000))
    assert load_tokenizer(folder).fingerprint == ours.fingerprint
    theirs = AutoTokenizer.from_pretrained(folder)
    assert theirs(TEXT).input_ids == [1, *load_tokenizer(folder).encode(TEXT)]
    assert theirs.decode(ours.encode(TEXT)) == TEXT


@BOTH
def test_it_takes_a_template_and_added_tokens(ours):
    tuned = ours.with_tokens(["The ж"]).with_template(TEMPLATE)
    assert tuned.encode("The ж") == [ours.vocab_size]
    folder = write_files("model", tuned.files(1000))
    chat = [{"role": "user", "content": " é The ж"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)
    assert Chat(load_tokenizer(folder)).prompt(chat) == expected.input_ids


def test_the_order_of_a_corpus_does_not_change_its_tokenizer():
    assert character_tokenizer("abca").fingerprint == character_tokenizer("cba").fingerprint
