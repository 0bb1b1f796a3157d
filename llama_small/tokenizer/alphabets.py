"""Tokenizers with one token for each character or for each byte."""

import json
from collections.abc import Iterable
from typing import Any

from llama_small.tokenizer.json_tokenizer import JsonTokenizer
from llama_small.tokenizer.lookup import BYTE_SPELLINGS

# With the ids that they have in our SentencePiece models.
ROLES = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}


def character_tokenizer(characters: Iterable[str]) -> JsonTokenizer:
    """A token for each distinct character. Their order doesn't matter."""
    return _without_merges(sorted(set(characters)), pre_tokenizer=None, decoder={"type": "Fuse"})


def byte_tokenizer() -> JsonTokenizer:
    """A token for each byte of UTF-8."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return _without_merges(BYTE_SPELLINGS, pre_tokenizer=byte_level, decoder=byte_level)


def _without_merges(alphabet: list[str], pre_tokenizer: Any, decoder: Any) -> JsonTokenizer:
    """Spelled out here, so that the fingerprint doesn't depend on the library's version."""
    vocabulary = {token: index for index, token in enumerate([*ROLES.values(), *alphabet])}
    options = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    bos = ROLES["bos_token"]
    start = {"SpecialToken": {"id": bos, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    definition = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **options}
            for token in ROLES.values()
        ],
        "normalizer": None,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {bos: {"id": bos, "ids": [vocabulary[bos]], "tokens": [bos]}},
        },
        "decoder": decoder,
        "model": {"type": "BPE", "unk_token": ROLES["unk_token"], "vocab": vocabulary, "merges": []},
    }
    return JsonTokenizer(json.dumps(definition), dict(ROLES))
