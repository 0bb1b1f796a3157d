"""Each folder here is a run that was stopped at step 5 of 8 by the code that first wrote its format."""

import shutil
from pathlib import Path

import pytest

from llama_small.api import load, train
from tests.support import make_documents, write_jsonl

# The default folder's name, and the loss that the same code's unbroken run ended at.
STORED = {"format-1": ("tiny-fast-wsd-92307c1d", 3.068130)}


@pytest.mark.parametrize("version", STORED)
def test_a_stored_run_opens_and_its_command_resumes_it(version, capsys):
    name, loss = STORED[version]
    folder = Path(shutil.copytree(Path(__file__).with_name(version), Path("runs", name)))
    write_jsonl("documents.jsonl", make_documents(20))
    assert load(folder).generate("The")
    result = train(folder, tokenizer=folder / "best")
    assert "Resuming from step 5" in capsys.readouterr().err
    assert (result.folder, result.summary["tokens"]) == (folder, 256)
    assert result.summary["final_val_loss"] == pytest.approx(loss, abs=1e-4)
