"""Finding model folders, and opening ours elsewhere."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
from huggingface_hub import errors

from llama_small.api import load
from llama_small.errors import UserError
from llama_small.hub import model_folder, tokenizer_path
from llama_small.tokenizer.alphabets import character_tokenizer
from tests.tokenizer.opening_folders import open_folder
from tests.tokenizer.support import assert_opened_alike, every_kind_of_folder, write_random_model


def test_transformers_opens_every_kind_of_folder_and_pads_a_batch(pretrained):
    for folder in every_kind_of_folder(pretrained):
        assert_opened_alike(folder, open_folder(folder))


def test_characters_that_llama_cpp_would_take_for_a_space_are_not_exported(pretrained):
    model = load(write_random_model("model", pretrained, character_tokenizer("a \u2581")))
    with pytest.raises(UserError, match="--tokenizer bytes"):
        model.export_gguf("model.gguf")


def test_a_run_opens_with_only_its_final_model_left(pretrained):
    final = shutil.copytree(pretrained / "final", Path("run/final"))
    assert model_folder("run") == tokenizer_path("run") == final


@pytest.mark.parametrize("find", [model_folder, tokenizer_path])
@pytest.mark.parametrize(
    ("name", "failure", "said"),
    [
        ("./modles/x", None, "no such (file or )?folder"),
        ("modles/x", errors.RepositoryNotFoundError, "no such folder .* no model of that name"),
        ("owner/x", errors.GatedRepoError, "Ask for access"),
        ("owner/x@mian", errors.RevisionNotFoundError, "no such revision"),
        ("modles/x", errors.HfHubHTTPError, "no such folder .* 500 Server Error. Try later"),
    ],
)
def test_a_name_that_leads_nowhere_says_why(find, name, failure, said, monkeypatch):
    error = failure and failure("500 Server Error.\n\nTry later.", response=Mock(headers={}))
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    with pytest.raises(UserError, match=said):
        find(name)
