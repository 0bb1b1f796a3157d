import io
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from llama_small.api import load
from llama_small.config.architecture import Architecture
from llama_small.config.generation_settings import GenerationSettings
from llama_small.errors import UserError
from llama_small.generation.batching import generate, in_order
from llama_small.generation.decoder import Predictor
from llama_small.generation.sampling import choose
from llama_small.generation.text_stream import TextStream
from llama_small.model.argmax import best_tokens, likeliest
from llama_small.tokenizer.loading import as_json
from tests.support import make_documents, random_model

PROMPTS = ["", "The", *(document[: 9 * n] for n, document in enumerate(make_documents(6, seed=3), 1))]


def uncached_greedy(model, prompt, count, stop_ids):
    ids, window, context = [], list(prompt)[-8:], model.architecture.seq_len
    while len(ids) < count and not stop_ids & {*ids}:
        window = window[-context // 2 :] if len(window) > context else window
        ids.append(int(model.logits(model(torch.tensor([window])))[0, -1].argmax()))
        window.append(ids[-1])
    return ids


@pytest.mark.parametrize("batch_size", [1, 3, 32])
def test_greedy_rows_equal_lone_uncached_ones_while_contexts_fill_and_rows_end(tokenizer, batch_size):
    model = random_model(Architecture(12, dim=16, layers=2, heads=4, kv_heads=2, hidden_dim=16, seq_len=8))
    prompts = [[(3 * n + i * i) % 12 for i in range(1 + n % 11)] for n in range(14)] + [[0]]
    settings = GenerationSettings(temperature=0, max_new_tokens=20, batch_size=batch_size)
    ours = [[] for _ in prompts]
    for update in in_order(generate(Predictor(model), tokenizer, prompts, settings)):
        assert not any(ours[update.number + 1 :])
        ours[update.number].append(update.token)
    assert ours == [uncached_greedy(model, prompt, 20, tokenizer.stop_ids) for prompt in prompts]
    assert len({len(ids) for ids in ours}) > 2, "rows must end at different times"


def test_draws_ignore_batch_neighbours_and_differ_between_samples(pretrained):
    model, values = load(pretrained, precision="fp32"), {"max_new_tokens": 12, "num_samples": 2}
    together = [one.text for one in model.complete(PROMPTS, **values)]
    assert together == [
        one.text for prompt in PROMPTS for one in model.complete([prompt], batch_size=1, **values)
    ]
    assert together[0] != together[1]


@pytest.mark.parametrize(
    "values",
    [
        {"repetition_penalty": 1.4},
        {"num_beams": 3},
        {"num_beams": 4, "length_penalty": 0.0},
        {"num_beams": 2, "length_penalty": 2.0, "repetition_penalty": 1.2},
    ],
)
def test_penalties_and_beams_give_transformers_text(pretrained, values):
    ours = load(pretrained, precision="fp32")
    theirs = AutoModelForCausalLM.from_pretrained(pretrained / "best")
    # A full stop as a second end token, so that beams finish at many lengths.
    tokenizer = ours.stored.tokenizer
    tokenizer.stop_ids |= {tokenizer.encode("a.")[-1]}
    count = values.get("num_beams", 1)
    for prompt in PROMPTS[:5]:
        ids = ours.generator.encode(prompt)
        expected = theirs.generate(
            torch.tensor([ids]),
            max_new_tokens=24,
            eos_token_id=sorted(tokenizer.stop_ids),
            pad_token_id=2,
            num_return_sequences=count,
            **values,
        )
        found = ours.complete([prompt], temperature=0, max_new_tokens=24, num_samples=count, **values)
        assert [(prompt + one.text) for one in found] == [
            tokenizer.decode(row.tolist()).removesuffix(".") for row in expected
        ]


@pytest.mark.parametrize("convert", [lambda tokenizer: tokenizer, as_json])
@pytest.mark.parametrize("prompt", ["", "The", "🙂", "é🙂漢"])
def test_text_streams_in_whole_characters(tokenizer, convert, prompt):
    text, before = " 漢字🙂é漢 a  b\n🙂🙂", tokenizer.encode(prompt)
    stream = TextStream(convert(tokenizer), [tokenizer.bos_id, *before], stops=())
    assert "".join(map(stream.add, tokenizer.encode(prompt + text)[len(before) :])) == text


@given(st.text("ab é", max_size=30), st.lists(st.text("ab é", min_size=1, max_size=4), max_size=1))
def test_nothing_from_a_stop_text_on_is_shown(tokenizer, text, stops):
    stream, shown = TextStream(tokenizer, [tokenizer.bos_id], stops), ""
    for token in tokenizer.encode(text):
        shown += "" if stream.has_stopped else stream.add(token)
    assert shown + stream.rest() == (text.split(stops[0])[0] if stops else text)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"temperature": 1, "top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"temperature": 1, "top_p": 0.7}, [0, 2 / 3, 1 / 3]),
    ],
)
def test_draws_follow_the_adjusted_distribution(values, expected):
    logits = torch.tensor([0.1, 0.6, 0.3]).log().repeat(1000, 1)
    tokens = choose(logits, GenerationSettings(**values), [(n + 0.5) / 1000 for n in range(1000)])
    assert (torch.tensor(tokens).bincount() / 1000).tolist() == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(("tokens", "count"), [(4096, 1), (4099, 7), (32001, 50), (60, 50)])
def test_the_likeliest_pieces_are_topks(tokens, count):
    logits = torch.randn(5, tokens, generator=torch.Generator().manual_seed(0))
    logits[0, -count:] += 10
    torch.testing.assert_close(tuple(likeliest(logits, count)), tuple(logits.topk(count)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_best_piece_is_argmaxs_with_ties_and_in_rows_of_either_sign(dtype):
    shifts = torch.tensor([-100, -3, 0, 100]).repeat(10)[:, None]
    logits = (torch.randn(40, 999, generator=torch.Generator().manual_seed(0)) + shifts).to(dtype)
    logits[:, ::7] = -torch.inf
    assert torch.equal(best_tokens(logits), logits.argmax(1))


def test_prompts_come_from_flags_lines_records_and_typing(command, pretrained, monkeypatch):
    def texts(*arguments):
        output = command(
            "generate", pretrained, "--temperature", 0, "--precision", "fp32", "--json", *arguments
        )[1]
        return [(line["prompt"], line["text"]) for line in map(json.loads, output.splitlines())]

    expected = texts("--prompt", "The", "--prompt", "The é")
    assert [prompt for prompt, _ in expected] == ["The", "The é"]
    Path("lines.txt").write_bytes("\ufeffThe \r\n\r\nThe é".encode())
    Path("records.jsonl").write_text('{"prompt": "The"}\n{"text": "The \\u00e9"}\n')
    Path("western.txt").write_text("The\nThe é", "cp1252")
    Path("strings.json").write_text('["The", "The \\u00e9"]')
    monkeypatch.setattr("sys.stdin", io.StringIO("The\n\nThe é\n"))
    for arguments in (
        ["--prompts-file", "lines.txt"],
        ["--prompts-file", "records.jsonl"],
        ["--prompts-file", "western.txt", "--encoding", "cp1252"],
        ["--prompts-file", "strings.json"],
        ["--interactive"],
    ):
        assert texts(*arguments) == expected


@pytest.mark.parametrize("convert", [lambda tokenizer: tokenizer, as_json])
def test_a_stray_byte_costs_no_other_character(tokenizer, convert):
    stream = TextStream(convert(tokenizer), [tokenizer.bos_id], ())
    content = "日本".encode() + b"\xe6" + "語🙂\ufffd日é".encode()
    assert "".join(stream.add(3 + byte) for byte in content) == content.decode(errors="replace")


def test_a_mistake_in_python_is_a_user_error(pretrained):
    model = load(pretrained)
    for mistake in (
        lambda: model.generate("a", temprature=0),
        lambda: model.generate(["a", "b"]),
        lambda: model.complete([{"role": "user", "content": "a"}]),
        lambda: model.evaluate("a.txt", top_k=3),
        lambda: model.export_gguf("a.gguf", "q4"),
    ):
        with pytest.raises(UserError):
            mistake()


def test_a_vanishing_temperature_is_greedy():
    assert choose(torch.tensor([[0.1, 0.6, 0.3]]), GenerationSettings(temperature=1e-50), [0.9]) == [1]


def test_text_that_the_outputs_encoding_lacks_is_escaped(command, pretrained, monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert command("generate", pretrained, "--prompt", "é日", "--max-new-tokens", 1)[0] == 0
    assert output.buffer.getvalue().startswith(b"\xe9\\u65e5")
