"""Texts and records from Python become a file in the cache, so that their run is like any other.

The cache is private and holds the text's tokens anyway. A run's folder, which people share, gets none of it.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Set
from os import PathLike
from pathlib import Path
from typing import Any

from llama_small.config.saved import values_from_config
from llama_small.data.token_cache import Cache, Draft, Facts
from llama_small.errors import UserError

# Each keyword, and the setting whose place it takes.
STANDS_FOR = {"texts": "data", "val_texts": "val_data"}
LINES_WRITTEN_AT_ONCE = 4096
# It has a line break, or a space and no sign of a folder or a glob.
SENTENCE = re.compile(r"(?s)[^\n]*\n.*|[^ /\\*]* [^/\\*]*")


def with_texts_saved(config: str | PathLike[str] | None, settings: dict[str, Any]) -> dict[str, Any]:
    """`settings`, with the path of a file in place of `texts` and of `val_texts`."""
    saved = {name: value for name, value in settings.items() if name not in STANDS_FOR}
    for keyword, setting in STANDS_FOR.items():
        _refuse_text_as_path(settings.get(setting), setting, keyword)
        if settings.get(keyword) is None:
            continue
        if settings.get(setting):
            raise UserError(f"{keyword} takes the place of {setting}: give only one of them.")
        saved[setting] = _saved(_lines(settings[keyword], keyword), keyword, _cache(config, settings))
    return saved


def _refuse_text_as_path(given: Any, setting: str, keyword: str) -> None:
    """The error for a missing file would quote the whole text, and not name the way out."""
    for value in given if isinstance(given, list | tuple) else [given]:
        is_text = isinstance(value, str) and SENTENCE.fullmatch(value) and not os.path.lexists(value)
        if is_text or not isinstance(value, str | PathLike | None):
            raise UserError(
                f"{setting} takes paths, and {value!r:.40} is none. Pass text in memory as {keyword}=[...]."
            )


def _cache(config: str | PathLike[str] | None, settings: dict[str, Any]) -> Cache:
    earlier = config or settings.get("extend")
    inherited = values_from_config(Path(earlier).expanduser(), {}) if earlier else {}
    return Cache((inherited | settings).get("cache_dir"))


def _lines(texts: Any, keyword: str) -> list[bytes]:
    if isinstance(texts, str):
        texts = [texts]
    elif hasattr(texts, "columns"):  # Iterating over a table gives its columns, not its rows.
        raise UserError(f'{keyword} takes one column of a table, or its rows: table.to_dict("records").')
    elif not isinstance(texts, Iterable) or isinstance(texts, Mapping | Set):
        raise UserError(f"{keyword} takes a list of strings or of dicts, not a {type(texts).__name__}.")
    lines = []
    for index, text in enumerate(texts):
        if not isinstance(text, str | Mapping):
            raise UserError(f"{keyword}[{index}] is a {type(text).__name__}, not a string or a dict.")
        try:
            line = json.dumps({"text": text} if isinstance(text, str) else dict(text), ensure_ascii=False)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{keyword}[{index}]: {error}. Use only strings, numbers, lists and dicts."
            ) from None
        # Half of a character becomes JSON's escape for it, and the reader then names its line.
        lines.append(f"{line}\n".encode(errors="backslashreplace"))
    if not lines:
        raise UserError(f"{keyword} is empty.")
    return lines


def _saved(lines: list[bytes], keyword: str, cache: Cache) -> str:
    """Equal texts give the same file, so the same call finds its tokens and its run again."""
    name = f"{keyword}.jsonl"
    content = hashlib.sha256()
    for line in lines:
        content.update(line)

    def write(draft: Draft) -> Facts:
        for start in range(0, len(lines), LINES_WRITTEN_AT_ONCE):
            draft.append(name, b"".join(lines[start : start + LINES_WRITTEN_AT_ONCE]))
        return {}

    return str(cache.open("texts", [name, content.hexdigest()], write).folder / name)
