import re
from functools import cache

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from llama_small.errors import UserError
from llama_small.tokenizer.alphabets import byte_tokenizer, character_tokenizer
from llama_small.tokenizer.bpe_training import train_tokenizer
from llama_small.tokenizer.interface import UNJOINED_CONTEXT
from llama_small.tokenizer.json_tokenizer import JsonTokenizer
from llama_small.tokenizer.loading import as_json
from llama_small.tokenizer.lookup import BYTE_SPELLINGS
from tests.tokenizer.support import foreign_tokenizer


def ids_of(tokens):
    return {token: index for index, token in enumerate(tokens)}


def json_tokenizer(model, **steps):
    tokenizer = Tokenizer(model)
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    tokenizer.add_special_tokens(["</s>"])
    return JsonTokenizer(tokenizer.to_str(), {"eos_token": "</s>"})


def letters(**steps):
    return json_tokenizer(models.BPE(ids_of([*"abcfi", "ab"]), [("a", "b")]), **steps)


def words(*vocabulary):
    model = models.WordLevel(ids_of(vocabulary), unk_token="<unk>")
    return json_tokenizer(model, pre_tokenizer=pre_tokenizers.WhitespaceSplit())


sentence_piece = cache(foreign_tokenizer)
MAKERS = {
    "chars": lambda: character_tokenizer("abc"),
    "bytes": byte_tokenizer,
    "ours": lambda: train_tokenizer(["abc"], 300),
    "drops": letters,
    "lower case": lambda: letters(
        normalizer=normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    ),
    "filters": lambda: letters(normalizer=normalizers.Replace(Regex("[^abc]"), "")),
    "blanks": lambda: json_tokenizer(
        models.BPE(ids_of("ab "), []), normalizer=normalizers.Replace(Regex("[^ab]"), " ")
    ),
    "lacks bytes": lambda: json_tokenizer(
        models.BPE(ids_of(b for i, b in enumerate(BYTE_SPELLINGS) if i not in (0x04, 0xA9)), []),
        pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=False),
    ),
    "atoms": lambda: json_tokenizer(
        models.WordLevel(ids_of(["C", "Cl", "<unk>"]), unk_token="<unk>"),
        pre_tokenizer=pre_tokenizers.Split(Regex("Cl?"), "removed", invert=True),
    ),
    "words": lambda: words("do", "re", "<unk>"),
    "words, no <unk>": lambda: words("do", "re"),
    "SentencePiece": sentence_piece,
    "unigram": lambda: as_json(sentence_piece()),
}


@pytest.mark.parametrize(
    ("kind", "whole", "lossy", "shown"),
    [
        ("chars", "cab", "abжc#ж", "'ж' (U+0436), '#' (U+0023), in 'abжc#ж'"),
        ("bytes", "ж\0", "a \udc80", r"'\udc80'"),
        ("ours", "ж\0", "a \udc80", r"'\udc80'"),
        ("drops", "cab", "abжcab", "'ж'"),
        ("drops", "cab", "ab c", "' ' (U+0020)"),
        ("drops", "cab", "ab</s>", "'<'"),
        ("lower case", "ABﬁ", "AЖ", "'Ж'"),
        ("filters", "a b", "ab7", "'7'"),
        ("lacks bytes", "è\x05", "a\x04b", r"'\x04' (U+0004)"),
        ("lacks bytes", "è\x05", "èé", "'é'"),
        ("blanks", "a\tb", "aжb", "'ж'"),
        ("atoms", "CClC", "CCllC", "'l'"),
        ("words", "do re\n<unk>", "do red re", "'red'"),
        ("words, no <unk>", "do re", "do red re", "'red'"),
        ("SentencePiece", " The  ﬁle\n", "The ж", "'ж'"),
        ("SentencePiece", "The", "The\x01", r"'\x01'"),
        ("unigram", " The  ﬁle\n", "The ж", "'ж'"),
    ],
)
def test_text_that_would_be_lost_is_refused_and_shown(kind, whole, lossy, shown):
    tokenizer = MAKERS[kind]()
    for _ in range(2):  # Characters are judged once, and remembered.
        assert tokenizer.encode(whole)
        with pytest.raises(UserError, match=f"can't encode {re.escape(shown)}"):
            tokenizer.encode_batch([whole, "", lossy])


@pytest.mark.parametrize(
    ("kind", "context", "text"),
    [("chars", UNJOINED_CONTEXT, "cab"), ("drops", UNJOINED_CONTEXT, "cab"), ("words", "o re", " do")],
)
def test_a_context_is_neither_refused_nor_kept(kind, context, text):
    tokenizer = MAKERS[kind]()
    ids, lengths = tokenizer.encode_joined({1: context}, [text, text])
    assert ids.tolist() == 2 * tokenizer.encode(text)
    assert lengths.tolist() == [len(ids) // 2] * 2


@pytest.mark.parametrize("kind", ["chars", "drops"])
def test_markers_and_added_tokens_need_no_tokens_for_their_characters(kind):
    tokenizer = MAKERS[kind]().with_tokens(["[x]"])
    assert len(tokenizer.encode("c[x]c")) == 3
    tokenizer.check_marked(["c</s>"], tokenizer.encode_marked(["c</s>"]))
    with pytest.raises(UserError, match="can't encode 's'"):
        tokenizer.check_marked(["c</s>s"], tokenizer.encode_marked(["c</s>s"]))


def test_a_tokenizer_that_rewrites_text_says_so_once(capsys):
    tokenizer = MAKERS["lower case"]()
    tokenizer.encode("abc")
    assert capsys.readouterr() == ("", "")
    tokenizer.encode("AB")
    assert "".join(capsys.readouterr()).count("rewrites") == 1
