"""The manual and --help agree with the parsers."""

import json
import re
import shlex

import pytest

from llama_small import __version__
from llama_small.__main__ import COMMANDS, dispatch
from llama_small.commands.flags import Parser
from llama_small.config.fields import as_text
from llama_small.errors import UserError
from tests.support import ROOT, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = [*COMMANDS, "ablate finetune"]


class ParsedError(Exception):
    pass


@pytest.fixture
def parse(monkeypatch):
    given = Parser.given

    def stop_after_parsing(parser, arguments):
        given(parser, arguments)
        raise ParsedError

    def parse(line):
        with pytest.raises(ParsedError):
            dispatch(shlex.split(line, comments=True))

    monkeypatch.setattr(Parser, "given", stop_after_parsing)
    return parse


def help_of(name, capsys):
    with pytest.raises(SystemExit):
        dispatch([*name.split(), "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("name", NAMES)
def test_the_manual_lists_every_flag(name, capsys):
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    flags = set(re.findall(r"^  --([a-z0-9-]+)", help_of(name, capsys), re.MULTILINE))
    assert flags
    assert flags - set(re.findall(r"--(?:no-)?([a-z0-9-]+)", manual)) == set()


@pytest.mark.parametrize("name", NAMES)
def test_the_example_in_help_parses(name, capsys, parse):
    (example,) = re.findall(rf"^example: llama-small ({name} .*)", help_of(name, capsys), re.MULTILINE)
    parse(example)


def test_the_manuals_commands_parse(parse):
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    lines = re.findall(r"^(?:llama-small |torchrun .*-m llama_small\.)(.*)", text, re.MULTILINE)
    assert len(lines) > 30
    for line in lines:
        parse(line)
    with pytest.raises(UserError, match="unexpected --schedular"):
        parse("train --schedular cosine")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_version(capsys):
    dispatch(["--version"])
    assert capsys.readouterr().out == f"llama_small {__version__}\n"


@pytest.mark.parametrize("name", ["train", "finetune"])
def test_the_defaults_in_help_are_those_of_a_run(name, capsys, monkeypatch, small, tuning):
    monkeypatch.setenv("COLUMNS", "1000")
    text = re.sub(r"\n {10,}", " ", help_of(name, capsys))
    stated = dict(re.findall(r"^  --([a-z0-9-]+) .*\(default: ([\w.]+)[),;]", text, re.MULTILINE))
    values = small | {"batch_size": None} if name == "train" else tuning | {"batch_size": None, "lr": None}
    folder = run(values, max_steps=1, out="run").folder
    used = json.loads((folder / "config.json").read_text())["settings"]
    # These follow the data, or have no effect on this run.
    unchecked = {"epochs", "seq-len", "short-start", "decay-fraction", "device", "precision", "csv-quotes"}
    unchecked.add("val-bytes")  # It is recorded as a number.
    checked = {flag: value for flag, value in stated.items() if used.get(flag.replace("-", "_")) is not None}
    assert len(checked) > 20
    for flag in checked.keys() - unchecked:
        value = used[flag.replace("-", "_")]
        assert checked[flag] == ("yes" if value is True else as_text(value)), flag
