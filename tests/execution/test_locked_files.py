"""Windows refuses to replace a file that another program has open."""

from pathlib import Path

import pytest

from llama_small import storage
from tests.support import run


@pytest.fixture
def refusals(monkeypatch):
    """Maps a file's name to the times that replacing it is refused."""
    left = {}
    replace = Path.replace

    def refusing(source, target):
        if target.exists() and left.get(target.name):
            left[target.name] -= 1
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(storage, "LOCKS_OPEN_FILES", True)
    monkeypatch.setattr(storage, "SECONDS_BETWEEN_TRIES", (0, 0, 0))
    return left


def test_a_file_that_is_held_for_a_moment_is_waited_for(refusals):
    file = Path("a.json")
    storage.write_json(file, {"version": 1})
    refusals["a.json"] = 3
    storage.write_json(file, {"version": 2})
    refusals["a.json"] = 4
    with pytest.raises(PermissionError):
        storage.write_json(file, {"version": 3})
    assert storage.read_json(file) == {"version": 2}


@pytest.mark.parametrize(("times", "best_step"), [(4, 4), (99, 2)], ids=["until the end", "for ever"])
def test_a_best_model_that_is_in_use_does_not_end_the_run(small, refusals, capsys, times, best_step):
    refusals["model.safetensors"] = times
    summary = run(small, max_steps=4, eval_every=2, val_bytes=500).summary
    assert (summary["steps"], summary["best_step"]) == (4, best_step)
    assert "Close what is using it" in capsys.readouterr().err
