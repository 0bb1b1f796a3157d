"""Opening a tokenizer's file, or those in a model folder."""

import json
from pathlib import Path
from typing import Any

from llama_small.errors import UserError
from llama_small.file_names import SENTENCE_PIECE_FILE, TOKENIZER_JSON
from llama_small.tokenizer.interface import Tokenizer
from llama_small.tokenizer.json_tokenizer import JsonTokenizer
from llama_small.tokenizer.sentence_piece import SentencePiece
from llama_small.tokenizer.sidecars import Sidecars, added_token

LARGEST_BYTES = 256 << 20


def load_tokenizer(path: Path) -> Tokenizer:
    sidecars = Sidecars(path if path.is_dir() else path.parent)
    if path.is_dir():
        # Only a tokenizer.json made from our SentencePiece model splits special tokens, to agree with it.
        is_derived = sidecars.config.get("split_special_tokens") and (path / SENTENCE_PIECE_FILE).is_file()
        has_json = (path / TOKENIZER_JSON).is_file() and not is_derived
        path = path / (TOKENIZER_JSON if has_json else SENTENCE_PIECE_FILE)
    if not path.is_file():
        raise UserError(f"no tokenizer at {path}.")
    if not 0 < path.stat().st_size <= LARGEST_BYTES:
        raise _not_a_tokenizer(path)
    return _from_json(path, sidecars) if path.suffix == ".json" else _from_sentence_piece(path, sidecars)


def as_json(tokenizer: Tokenizer) -> JsonTokenizer:
    """The same tokenizer in the form that can take a template and added tokens."""
    if isinstance(tokenizer, JsonTokenizer):
        return tokenizer
    assert isinstance(tokenizer, SentencePiece)
    return JsonTokenizer(
        tokenizer.definition,
        tokenizer.roles,
        tuple(tokenizer.stop_ids),
        sentence_piece=tokenizer.model,
        generation_config=tokenizer.generation_config,
    )


def _from_sentence_piece(path: Path, sidecars: Sidecars) -> Tokenizer:
    try:
        tokenizer = SentencePiece(path.read_bytes(), sidecars.stops, sidecars.generation_config)
    except (RuntimeError, ValueError):
        raise _not_a_tokenizer(path) from None
    if tokenizer.eos_id < 0:
        raise _no_end_token(path)
    if not _is_changed(tokenizer, sidecars):
        return tokenizer
    definition = json.loads(tokenizer.definition)
    if not sidecars.config.get("add_bos_token"):
        definition["post_processor"] = None
    if sidecars.is_llama_class:  # It drops the step that keeps these whole, and adds them instead.
        symbols = tokenizer.user_symbols.items()
        definition["added_tokens"] += [added_token(index, text, normalized=False) for text, index in symbols]
        definition["model"]["ignore_merges"] = False
    sidecars.named_roles = tokenizer.roles | sidecars.named_roles
    return _configured(path, json.dumps(definition, ensure_ascii=False), sidecars, tokenizer.model)


def _is_changed(tokenizer: SentencePiece, sidecars: Sidecars) -> bool:
    """Whether the files beside the model ask for something that SentencePiece doesn't do."""
    added = [token["content"] for token in sidecars.added_tokens]
    roles = tokenizer.roles
    return (
        bool(sidecars.chat_template)
        or not set(added) <= set(roles.values())
        or any(sidecars.named_roles.get(role, token) != token for role, token in roles.items())
        or any(sidecars.config.get(key) is False for key in ("add_bos_token", "add_prefix_space", "legacy"))
    )


def _from_json(path: Path, sidecars: Sidecars) -> JsonTokenizer:
    converted_from = path.with_suffix(".model")
    sentence_piece = converted_from.read_bytes() if converted_from.is_file() else None
    try:
        return _configured(path, path.read_text("utf-8-sig"), sidecars, sentence_piece)
    except (ValueError, KeyError, TypeError):
        raise _not_a_tokenizer(path) from None


def _configured(path: Path, text: str, sidecars: Sidecars, sentence_piece: bytes | None) -> JsonTokenizer:
    stored = json.loads(text)
    definition, roles = sidecars.apply(stored)
    if "eos_token" not in roles:
        raise _no_end_token(path)
    if definition != stored:  # The fingerprint is that of the text.
        text = json.dumps(definition, ensure_ascii=False)
    try:
        tokenizer = JsonTokenizer(
            text, roles, sidecars.stops, sidecars.chat_template, sentence_piece, sidecars.generation_config
        )
    except Exception as error:  # The library raises nothing narrower.
        raise UserError(f"{path} is not a tokenizer that can be read: {error}.") from None
    _check_ids(path, tokenizer, sidecars.added_tokens)
    return tokenizer


def _check_ids(path: Path, tokenizer: JsonTokenizer, added: list[dict[str, Any]]) -> None:
    """The library numbers added tokens by itself."""
    for token in added:
        if (found := tokenizer.id_of(token["content"])) != token["id"]:
            raise UserError(
                f"the files beside {path} give {token['content']!r} the id {token['id']}, but the vocabulary "
                f"puts it at {found}. Correct the id, or list the tokens before it too."
            )


def _not_a_tokenizer(path: Path) -> UserError:
    return UserError(
        f"{path} is not a SentencePiece model or a tokenizer.json. `llama-small tokenizer` trains one."
    )


def _no_end_token(path: Path) -> UserError:
    return UserError(
        f"{path} has no end-of-text token, which documents need to end with. If a tokenizer.json has one "
        'under an unusual name, give that as "eos_token" in a tokenizer_config.json beside it. '
        'If it has none, call add_special_tokens(["</s>"]) on it, and save it again.'
    )
