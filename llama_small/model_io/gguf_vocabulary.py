"""A tokenizer as GGUF's metadata. One that llama.cpp would apply differently is refused."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gguf import TokenType
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from llama_small.errors import UserError
from llama_small.tokenizer.interface import SPACE
from llama_small.tokenizer.json_tokenizer import JsonTokenizer

LLAMA_3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# llama.cpp knows the ways of splitting text by name.
SPLITTERS = {
    ("ByteLevel, by regex",): "gpt-2",
    ("single digits", "ByteLevel, by regex"): "smollm",
    (LLAMA_3_SPLIT, "ByteLevel"): "llama-bpe",
}
SPACE_MARKING = {"Prepend", "Replace ' '", "Metaspace"}
# llama.cpp needs a merge. This one never applies, since a letter and a digit are split apart first.
IDLE_MERGE = "a 0"


def add_vocabulary(writer: Any, tokenizer: JsonTokenizer, vocab_size: int) -> None:
    definition = json.loads(tokenizer.definition)
    model = definition["model"]
    if model["type"] != "BPE":
        raise UserError(f"the tokenizer is a {model['type']} model, and only BPE can be exported.")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    steps = (*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"]))
    tokens, types = _tokens(definition, tokenizer, vocab_size)
    if steps in SPLITTERS:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(SPLITTERS[steps])
        writer.add_token_merges([" ".join(merge) for merge in merges] or [IDLE_MERGE])
    elif not steps and not merges and SPACE not in tokens:  # One token for each character.
        tokens = [SPACE if token == " " else token for token in tokens]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([0.0] * len(tokens))
        writer.add_add_space_prefix(False)
    elif not steps:
        raise UserError(
            f"llama.cpp marks spaces with {SPACE!r}, and this tokenizer tells the two apart. "
            "A model of --tokenizer bytes, or of the default tokenizer, can be exported."
        )
    elif model.get("byte_fallback") and set(steps) <= SPACE_MARKING:
        scores = _scores(tokenizer, merges)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([scores.get(token, -1e9) for token in tokens])
        writer.add_add_space_prefix(_adds_space(tokenizer))
    else:
        raise UserError(
            f"llama.cpp has no tokenizer that prepares text as this one does: {', '.join(steps)}."
        )
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id(tokenizer.bos_id)
    writer.add_eos_token_id(tokenizer.eos_id)
    other_stops = sorted(tokenizer.stop_ids - {tokenizer.eos_id})
    for add, token_id in zip([writer.add_eot_token_id, writer.add_eom_token_id], other_stops, strict=False):
        add(token_id)
    writer.add_add_bos_token(bool(tokenizer.opening))
    writer.add_add_eos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _tokens(definition: Any, tokenizer: JsonTokenizer, vocab_size: int) -> tuple[list[str], list[TokenType]]:
    tokens = [f"[PAD{index}]" for index in range(vocab_size)]
    types = [TokenType.UNUSED] * vocab_size
    for token, index in definition["model"]["vocab"].items():
        is_byte = definition["model"].get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        tokens[index] = token
        types[index] = TokenType.BYTE if is_byte else TokenType.NORMAL
    for token in definition["added_tokens"]:
        tokens[token["id"]] = token["content"]
        types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        if token["content"] == definition["model"].get("unk_token") and token["id"] not in tokenizer.stop_ids:
            types[token["id"]] = TokenType.UNKNOWN
    return tokens, types


def _adds_space(tokenizer: JsonTokenizer) -> bool:
    """llama.cpp treats a text's start as it does the place after a marker, where a chat's text starts."""
    markers = [tokenizer.roles["eos_token"]] if tokenizer.chat_template else []
    (ids,) = tokenizer.encode_marked(["".join(markers) + "a"])
    return tokenizer.spelling(ids[len(markers)]).startswith(SPACE)


def _scores(tokenizer: JsonTokenizer, merges: list[list[str]]) -> dict[str, float]:
    if tokenizer.sentence_piece:
        return {token.piece: token.score for token in ModelProto.FromString(tokenizer.sentence_piece).pieces}
    return {"".join(merge): -float(rank) for rank, merge in reversed(list(enumerate(merges)))}


def _steps(step: Any) -> Iterator[str]:
    """What is done to text before merging, in words."""
    match step:
        case None:
            pass
        case {"normalizers": steps} | {"pretokenizers": steps}:
            for inner in steps:
                yield from _steps(inner)
        case {"type": "ByteLevel", "add_prefix_space": False}:
            yield "ByteLevel, by regex" if step.get("use_regex", True) else "ByteLevel"
        case {"type": "ByteLevel"}:
            yield "ByteLevel, after a space"
        case {"type": "Digits", "individual_digits": True}:
            yield "single digits"
        case {"type": "Split", "pattern": {"Regex": pattern}}:
            yield pattern
        case {"type": "Replace", "pattern": {"String": text}}:
            yield f"Replace {text!r}"
        case _:
            yield step["type"]
