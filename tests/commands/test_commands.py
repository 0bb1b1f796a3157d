import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from llama_small.__main__ import COMMANDS
from llama_small.commands.training import training_parser
from tests.support import flags, make_documents, run, write_jsonl


@pytest.mark.parametrize("tunes", [False, True])
def test_torchrun_passes_every_flag_on(tunes):
    for flag in training_parser("", tunes)._option_string_actions:
        assert get_args_parser().parse_args(["-m", "ours", flag, "1"]).training_script_args == [flag, "1"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_needs_no_torch(name):
    script = "import sys; sys.modules['torch'] = None; from llama_small.__main__ import main; main()"
    result = subprocess.run([sys.executable, "-c", script, name, "--help"], capture_output=True, text=True)
    assert (result.returncode, result.stdout[:6]) == (0, "usage:")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--schedular cosine", "did you mean --scheduler"),
        ("--scheduler cos", "one of cosine, linear"),
        ("--lr nan", "--lr: expected a number above 0"),
        ("--batch-size 2.5", "whole number"),
        ("--warmup 0.1", "such as 5%"),
        ("--warmup 12", "as long as the whole run of 12 steps"),
        ("--warmup 100%", "as long as the whole run"),
        ("--epochs 2", "give only one"),
        ("--heads 5", "multiple of twice --heads"),
        ("--kv-heads 3", r"choose from \[1, 2, 4\]"),
        ("--tensor-parallel 3", r"choose from \[1, 2, 4\]"),
        ("--tensor-parallel 2", "--nproc-per-node 2"),
        ("--tensor-parallel 2 --fsdp", "can't be combined"),
        ("--dim 16384 --layers 1000", r"needs about [\d.]+TB of memory"),
        ("--vocab-size 100", "from 300"),
        ("--data nowhere", "no files at nowhere"),
        ("--weights 1 2", "2 values for 1 --data"),
        ("--encoding klingon", "unknown encoding"),
        ("--val-bytes lots", "such as 512KiB"),
        ("--tokenizer t.model", "drop it or --vocab-size"),
        ("--config nothing.json", "no file at"),
    ],
)
def test_a_bad_flag_is_one_line_and_exit_code_2_before_any_work(command, small, arguments, message):
    code, _, errors = command("train", *flags(small, cache_dir="fresh"), *arguments.split())
    assert code == 2
    assert re.fullmatch(f"error: .*{message}.*\n", errors)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("text", ["", "hi", "A few words only.\nAnd two lines.", "word " * 60])
def test_too_little_text_is_said_plainly(command, text):
    Path("tiny.txt").write_text(text)
    code, _, errors = command("train", "--data", "tiny.txt")
    assert code == 2
    assert re.search("error: .*(too little text|no text)", errors)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_a_run_says_so_and_goes_on(command, small, monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    code, output, errors = command("train", *flags(small, compile=True), "--json")
    assert (code, json.loads(output)["steps"]) == (0, 12)
    assert errors.count("without torch.compile") == 1


def test_a_space_in_torchs_path_means_eager_not_a_linker_error(command, small, monkeypatch):
    monkeypatch.setattr("torch.__file__", "/my projects/torch/__init__.py")
    code, _, errors = command("train", *flags(small, compile=True))
    assert (code, errors.count("without torch.compile")) == (0, 1)


def test_the_summarys_next_commands_work(command, small):
    code, output, errors = command("train", *flags(small, max_steps=40, out="my run"))
    assert code == 0
    assert re.search("parameters.*tokens.*40 steps.*CPU.*fp32", errors, re.DOTALL)
    assert "% of the data" in output
    generate, _, longer = map(shlex.split, output.split("Next:\n")[1].splitlines())
    assert command(*generate[1:])[1].startswith(generate[-1])
    assert json.loads(command(*longer[1:], "--json")[1])["steps"] == 80


def test_the_summary_names_overfitting(small):
    unregularized = {"dropout": 0, "input_noise": 0, "head_decay": 0, "weight_decay": 0}
    result = run(small | unregularized, max_documents=4, max_steps=100, eval_every=10)
    assert "overfitting" in result.description


def test_generation_is_seeded_streams_its_whole_text_and_outlasts_the_context(command, small):
    folder = run(small).folder

    def generated(*arguments):
        return command("generate", folder, "--prompt", "The é", "--top-k", 20, *arguments)[1]

    assert generated() == generated() != generated("--seed", 1)
    assert generated() == "The é" + json.loads(generated("--json"))["text"] + "\n"
    assert generated("--top-p", 0) == generated("--top-k", 1) == generated("--temperature", 0)
    assert "only the last 16" in command("generate", folder, "--prompt", "word " * 40)[2]
    assert command("generate", "nowhere")[0] == 2


def test_a_kept_tokenizer_is_the_automatic_one_and_is_never_overwritten(command, small, corpus_file):
    assert command("tokenizer", "--data", corpus_file, "--vocab-size", 400, "--out", "kept")[0] == 0
    assert run(small, tokenizer="kept/tokenizer.model", vocab_size=None).folder == run(small).folder
    before = Path("kept/tokenizer.model").read_bytes()
    assert command("tokenizer", "--data", corpus_file, "--vocab-size", 350, "--out", "kept")[0] == 2
    assert Path("kept/tokenizer.model").read_bytes() == before


def test_prepare_builds_the_cache_that_train_uses(command, small, corpus_file):
    data = ["--data", corpus_file, "--vocab-size", 400]
    facts = json.loads(command("prepare", *data, "--json")[1])
    assert f"{facts['tokens']:,}" in command("prepare", *data)[1]
    run(small, cache_dir=None)
    assert json.loads(command("cache", "--json")[1])["cache_bytes"] == facts["cache_bytes"] > 0
    assert command("cache", "--clear")[1].startswith("0B")


def test_mixing_says_how_often_each_source_repeats(command, small):
    other = write_jsonl("other.jsonl", make_documents(10, seed=4))
    code, _, errors = command("train", *flags(small), "--data", other, "--weights", 3, 1)
    assert code == 0
    assert re.search(
        r"75% from .*documents.jsonl.*\n.*25% from other.jsonl, which is read 0.\d+ times", errors
    )
