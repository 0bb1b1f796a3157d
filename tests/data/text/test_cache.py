import os
from pathlib import Path

import filelock
import numpy as np
import pytest

from llama_small.data import token_cache
from llama_small.data.token_cache import Cache
from llama_small.errors import UserError

DAMAGE = {
    "missing": Path.unlink,
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "edited": lambda path: path.write_bytes(path.read_bytes().replace(b"7", b"8")),
}


def write_numbers(draft):
    for start in range(draft.facts.get("count", 0), 700, 100):
        draft.append("numbers", np.arange(start, start + 100))
        draft.save({"count": start + 100})
    return draft.facts


def numbers(write=write_numbers):
    entry = Cache("cache").open("tokens", "numbers", write)
    assert entry.facts == {"count": 700}
    assert entry.array("numbers", int).tolist() == list(range(700))
    return entry


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["numbers", token_cache.MANIFEST])
@pytest.mark.parametrize("always_checked", [0, 1 << 20])
def test_a_damaged_entry_is_written_anew(damage, name, always_checked, monkeypatch):
    monkeypatch.setattr(token_cache, "ALWAYS_CHECKED_BYTES", always_checked)
    path = numbers().folder / name
    DAMAGE[damage](path)
    if path.exists():
        os.utime(path, (0, 0))  # The clock may not have moved on.
    numbers()


@pytest.mark.parametrize(("damage", "kept"), [(lambda path: None, 100), (DAMAGE["zeroed"], 0)])
def test_an_interrupted_entry_goes_on_from_its_last_save_if_that_is_intact(damage, kept):
    def interrupted(draft):
        draft.append("numbers", np.arange(100))
        draft.save({"count": 100})
        draft.append("numbers", b"never saved")
        raise KeyboardInterrupt

    def resumed(draft):
        assert draft.facts.get("count", 0) == kept
        return write_numbers(draft)

    with pytest.raises(KeyboardInterrupt):
        numbers(interrupted)
    damage(next(Path("cache").glob("tokens-*/numbers")))
    numbers(resumed)


def test_an_open_entry_outlives_clearing_and_other_files_are_left(monkeypatch):
    monkeypatch.setattr(token_cache, "BLOCK_BYTES", 1024)
    entry = numbers()
    Path("cache/tokens-of-my-own").write_text("mine")
    Cache("cache").clear()
    assert [path.name for path in Path("cache").glob("[!.]*")] == ["tokens-of-my-own"]
    assert np.concatenate([*entry.blocks("numbers", int)]).tolist() == list(range(700))


def test_a_read_only_cache_serves_what_it_has_and_names_the_way_out(monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(13, "Permission denied")

    numbers()
    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)  # A file's mode wouldn't stop root.
    numbers(write=None)
    with pytest.raises(UserError, match="--cache-dir"):
        Cache("cache").open("tokens", "other", write_numbers)
