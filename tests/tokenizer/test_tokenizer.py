from pathlib import Path

import pytest
import tokenizers as library
from hypothesis import example, given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer

from llama_small.data.text import chunks
from llama_small.errors import UserError
from llama_small.reading.formats.records import Section
from llama_small.tokenizer import sentence_piece
from llama_small.tokenizer.bpe_training import train_tokenizer
from llama_small.tokenizer.interface import SPACE
from llama_small.tokenizer.loading import as_json, load_tokenizer
from tests.support import make_documents
from tests.tokenizer.support import CODE, FRAGMENTS, foreign_tokenizer, texts, write_files


@pytest.fixture(scope="module")
def tokenizers():
    return {
        "ours": train_tokenizer([CODE, *make_documents(50)], 700),
        "unigram": foreign_tokenizer(),
        "bpe with symbols": foreign_tokenizer(
            model_type="bpe", user_defined_symbols=["<mask>"], byte_fallback=True
        ),
        "across words": foreign_tokenizer(
            model_type="bpe", split_by_whitespace=False, add_dummy_prefix=False
        ),
    }


@pytest.fixture(scope="module")
def exported(tokenizers, tmp_path_factory):
    opened = {}
    for kind, tokenizer in tokenizers.items():
        folder = write_files(tmp_path_factory.mktemp("exported"), tokenizer.files(10**6))
        opened[kind] = AutoTokenizer.from_pretrained(folder)
    return opened


# From a few fragments each, so that many have no space, nothing but spaces, or only what the trainer skips.
corpora = st.lists(st.sampled_from([*FRAGMENTS, SPACE, "abcd" * 1500]), min_size=1, max_size=4).flatmap(
    lambda few: st.lists(st.lists(st.sampled_from(few), min_size=1).map("".join), min_size=1, max_size=3)
)


@pytest.fixture(scope="module")
def near_lossless(tokenizers):
    """Two that can encode words alone, and others that differ from them in one option."""
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    changes = [
        {"user_defined_symbols": ["<mask>", SPACE * 3, SPACE + "x"]},
        {"user_defined_symbols": [f"x{SPACE}x"]},
        {"split_by_whitespace": False},
        {"add_dummy_prefix": False},
        {"remove_extra_whitespaces": True},
        {"treat_whitespace_as_suffix": True},
        {"normalization_rule_name": "nmt_nfkc"},
    ]
    models = [tokenizers["ours"], *(foreign_tokenizer(**options | change) for change in changes)]
    assert [model._encodes_words_alone for model in models] == [True] * 2 + [False] * 6
    return [(model, SentencePieceProcessor(model_proto=model.model)) for model in models]


spaced = st.lists(st.sampled_from([*FRAGMENTS, *[" ", SPACE, "x", "return"] * 4])).map("".join)


@given(batch=st.lists(spaced, min_size=1, max_size=4))
@example(batch=[" ", "x ", " x", "  ", f"x{SPACE} x", "x x     return   ", SPACE])
@example(batch=["x", "", "x"])
def test_encoding_each_distinct_word_once_gives_the_librarys_ids(near_lossless, batch):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sentence_piece, "_words_repeat", lambda texts: True)
        patch.setattr(sentence_piece, "usable_cores", lambda: 1)
        for tokenizer, processor in near_lossless:
            assert [ids.tolist() for ids in tokenizer._encode(batch).split()] == processor.encode(batch)


def test_words_are_encoded_alone_only_where_they_repeat():
    assert sentence_piece._words_repeat(make_documents(50) * 20)
    assert not sentence_piece._words_repeat(["a a a"])
    assert not sentence_piece._words_repeat([f"{number} {number / 7}" for number in range(5000)])


@given(text=texts)
def test_our_tokenizer_is_lossless(tokenizers, text):
    assert tokenizers["ours"].decode(tokenizers["ours"].encode(text)) == text


@given(corpus=corpora, vocab_size=st.sampled_from([300, 600]), text=texts)
@example(corpus=["gattaca" * 3000], vocab_size=300, text="a cat")
@example(corpus=["\r\n"], vocab_size=300, text=" a ")
@example(corpus=["a\u2585"], vocab_size=300, text="a\u2585 ")
def test_a_tokenizer_trained_on_any_corpus_is_lossless_in_both_forms(corpus, vocab_size, text):
    ours = train_tokenizer(corpus, vocab_size)
    exported = library.Tokenizer.from_str(ours.files(16)["tokenizer.json"].decode())
    exported.encode_special_tokens = True
    for one in [text, corpus[0][:500].replace(SPACE, " ")]:
        ids = ours.encode(one)
        assert exported.encode(one).ids == [1, *ids]
        assert ours.decode(ids) == exported.decode(ids) == as_json(ours).decode(ids) == one


@given(text=texts)
@example(text=CODE)
@example(text=" <s> leading\n\n  🙂</s>")
def test_transformers_gives_our_ids_and_text(tokenizers, exported, text):
    ids = exported["ours"](text).input_ids
    assert ids == [1, *tokenizers["ours"].encode(text)]
    assert exported["ours"].decode(ids[1:]) == text


@pytest.mark.parametrize("kind", ["unigram", "bpe with symbols", "across words"])
def test_other_kinds_of_sentencepiece_model_export_too(tokenizers, exported, kind):
    for text in ["  The <mask> of\n\ntwo  <s> 漢字 ", *make_documents(20, seed=3)]:
        assert exported[kind](text).input_ids[1:] == tokenizers[kind].encode(text)


@pytest.mark.parametrize("kind", ["ours", "unigram", "bpe with symbols", "across words"])
@pytest.mark.parametrize(
    "text",
    [CODE * 4, " ".join(make_documents(60)), ("漢字仮名" * 70 + "仮") * 40],
    ids=["code", "prose", "no spaces"],
)
def test_a_long_document_in_spans_gives_the_ids_of_the_whole(tokenizers, kind, text, monkeypatch):
    if kind == "unigram" and " " not in text:
        pytest.skip("periodic text has equally likely segmentations, which rounding decides between")
    monkeypatch.setattr(chunks, "SECTION_CHARS", 1000)
    tokenizer = tokenizers[kind]
    sections = [Section(text[start : start + 997], start > 0) for start in range(0, len(text), 997)]
    spans = list(chunks.spans(sections, tokenizer))
    assert len(spans) > 5
    assert chunks.encode(spans, tokenizer).tolist() == [1, *tokenizer.encode(text), 2]


def test_text_with_no_safe_cut_is_cut_anyway_and_loses_nothing(tokenizers, monkeypatch):
    monkeypatch.setattr(chunks, "LONGEST_UNCUT_CHARS", 40_000)
    spans = list(chunks.spans([Section(" " * 20_001, number > 0) for number in range(5)], tokenizers["ours"]))
    assert len(spans) == 3
    assert tokenizers["ours"].decode(chunks.encode(spans, tokenizers["ours"]).tolist()) == " " * 100_005


def test_long_passages_are_trained_on():
    assert len(train_tokenizer(["zyzzyva " * 2000], 300).encode("zyzzyva")) == 1


def test_a_script_with_more_characters_than_tokens_stays_lossless():
    text = "".join(chr(0x4E00 + number * number % 1009) for number in range(5000))
    tokenizer = train_tokenizer([text[:2500], text[2500:]], 400)
    assert tokenizer.vocab_size == 400
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("content", [b"", b'{"model": {}}', b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_that_is_no_model_is_named(content):
    Path("bad.model").write_bytes(content)
    with pytest.raises(UserError, match=r"bad\.model is not a SentencePiece model"):
        load_tokenizer(Path("bad.model"))
