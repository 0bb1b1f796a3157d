"""Opening a tokenizer's file, or those in a model folder."""

import json
from pathlib import Path
from typing import Any

from llama_small import storage
from llama_small.errors import UserError
from llama_small.file_names import CONFIG_FILE
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.json_tokenizer import JsonTokenizer
from llama_small.tokenizer.sentence_piece import SentencePiece

LARGEST_BYTES = 256 << 20
ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
# For a tokenizer.json that comes without a config.
USUAL_PIECES = {
    "bos_token": ("<s>", "<|begin_of_text|>", "<bos>", "[BOS]"),
    "eos_token": ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>", "[EOS]"),
}


def load_tokenizer(path: Path) -> Tokenizer:
    folder = path if path.is_dir() else path.parent
    config = _optional(folder / "special_tokens_map.json") | _optional(folder / "tokenizer_config.json")
    if path.is_dir():
        # Only a tokenizer.json made from our SentencePiece model splits special tokens, to agree with it.
        is_derived = config.get("split_special_tokens") and (folder / "tokenizer.model").is_file()
        has_json = (folder / "tokenizer.json").is_file() and not is_derived
        path = folder / ("tokenizer.json" if has_json else "tokenizer.model")
    if not path.is_file():
        raise UserError(f"no tokenizer at {path}.")
    if not 0 < path.stat().st_size <= LARGEST_BYTES:
        raise _not_a_tokenizer(path)
    if path.suffix == ".json":
        return _from_json(path, config)
    try:
        tokenizer = SentencePiece(path.read_bytes())
    except (RuntimeError, ValueError):
        raise _not_a_tokenizer(path) from None
    if tokenizer.eos_id < 0:
        raise _no_end_piece(path)
    template = _chat_template(folder, config)
    return as_json(tokenizer).with_template(template) if template else tokenizer


def as_json(tokenizer: Tokenizer) -> JsonTokenizer:
    """The same tokenizer in the form that can take a template and added tokens."""
    if isinstance(tokenizer, JsonTokenizer):
        return tokenizer
    assert isinstance(tokenizer, SentencePiece)
    return JsonTokenizer(
        tokenizer.definition,
        tokenizer.roles,
        sentence_piece=tokenizer.model,
        generation_config=tokenizer.generation_config,
    )


def _from_json(path: Path, config: dict[str, Any]) -> JsonTokenizer:
    folder, converted_from = path.parent, path.with_suffix(".model")
    try:
        definition = path.read_text("utf-8-sig")
        added = {token["content"] for token in json.loads(definition)["added_tokens"]}
    except (ValueError, KeyError, TypeError):
        raise _not_a_tokenizer(path) from None
    roles = {}
    for role in ROLES:
        named = config.get(role)
        candidates = [named["content"] if isinstance(named, dict) else named, *USUAL_PIECES.get(role, ())]
        if piece := next((piece for piece in candidates if piece in added), None):
            roles[role] = piece
    if "eos_token" not in roles:
        raise _no_end_piece(path)
    generation = _optional(folder / "generation_config.json") or _optional(folder / CONFIG_FILE)
    stops = generation.get("eos_token_id") or []
    try:
        return JsonTokenizer(
            definition,
            roles,
            tuple(stops) if isinstance(stops, list) else (stops,),
            _chat_template(folder, config),
            converted_from.read_bytes() if converted_from.is_file() else None,
        )
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path} is not a tokenizer that can be read: {error}.") from None


def _chat_template(folder: Path, config: dict[str, Any]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8-sig")
    template = config.get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def _optional(path: Path) -> dict[str, Any]:
    return storage.read_json(path) if path.is_file() else {}


def _not_a_tokenizer(path: Path) -> UserError:
    return UserError(
        f"{path} is not a SentencePiece model or a tokenizer.json. `llama-small tokenizer` trains one."
    )


def _no_end_piece(path: Path) -> UserError:
    return UserError(f"{path} has no end-of-text piece, which documents need to end with.")
