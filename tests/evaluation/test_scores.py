import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from gguf import GGUFReader, quants
from transformers import AutoModelForCausalLM, AutoTokenizer

from llama_small.api import load
from llama_small.data.batches import sequences_in_order
from tests.support import make_documents, run, write_jsonl


def test_evaluate_scores_every_token_as_transformers_does(command, pretrained):
    documents = make_documents(40, seed=7)
    scores = json.loads(
        command(
            "evaluate",
            pretrained,
            "--data",
            write_jsonl("a.jsonl", documents),
            "--precision",
            "fp32",
            "--json",
        )[1]
    )
    tokenizer, model = (
        kind.from_pretrained(pretrained / "best") for kind in (AutoTokenizer, AutoModelForCausalLM)
    )
    ids = torch.tensor([piece for text in documents for piece in [*tokenizer(text).input_ids, 2]])
    with torch.no_grad():
        logits = torch.cat([model(row[None]).logits[0] for row in ids[:-1].split(64)])
    loss = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    assert scores == pytest.approx(
        {
            "loss": loss,
            "perplexity": np.exp(loss),
            "bits_per_byte": loss * len(logits) / np.log(2) / len("".join(documents).encode()),
            "accuracy": (logits.argmax(1) == ids[1:]).float().mean().item(),
            "tokens": len(logits),
        },
        rel=1e-4,
    )
    assert load(pretrained, precision="bf16").evaluate("a.jsonl").loss == pytest.approx(loss, abs=0.01)


def test_evaluate_gives_a_runs_recorded_loss_on_text_and_on_examples(small, tuning):
    text, examples = write_jsonl("val.jsonl", make_documents(9, seed=7)), Path("examples.jsonl")
    examples.write_text("".join(Path(tuning["data"]).read_text().splitlines(keepends=True)[:9]))
    for values, data in [(small, text), (tuning, examples)]:
        result = run(values, val_data=str(data))
        scores = load(result.folder, precision="fp32").evaluate(data)
        assert scores.loss == pytest.approx(result.summary["best_val_loss"], abs=1e-5)


def test_several_paths_are_each_read_and_scored_as_they_are_alone(command, pretrained, tuning):
    paths = [str(write_jsonl("a.jsonl", make_documents(5, seed=1))), tuning["data"]]
    arguments = ["evaluate", pretrained, "--max-documents", 3, "--precision", "fp32", "--data"]
    alone = [json.loads(command(*arguments, path, "--json")[1]) for path in paths]
    both = json.loads(command(*arguments, *paths, "--json")[1])
    assert both["paths"] == {"a.jsonl": alone[0], "say.jsonl": alone[1]}
    assert both["tokens"] == sum(one["tokens"] for one in alone)
    assert both["loss"] * both["tokens"] == pytest.approx(sum(one["loss"] * one["tokens"] for one in alone))
    assert command(*arguments, *paths, "--cache-dir", "mine")[1].count("token accuracy") == 3
    assert any(Path("mine").iterdir())


def test_rows_of_a_stream_take_flat_memory():
    def peak(blocks):
        tracemalloc.start()
        rows = sequences_in_order((np.arange(10_007) for _ in range(blocks)), 64, 1024)
        assert sum(int((batch.targets >= 0).sum()) for batch in rows) == 10_007 * blocks - 1
        return (tracemalloc.get_traced_memory()[1], tracemalloc.stop())[0]

    assert peak(100) < 1.2 * peak(10)


@pytest.mark.parametrize(("kind", "tolerance"), [("f32", 0), ("f16", 1e-3), ("q8_0", 1e-2)])
def test_an_export_holds_the_weights_and_replaces_no_file(command, pretrained, kind, tolerance):
    assert command("export", pretrained, "--gguf", "a.gguf", "--type", kind)[0] == 0
    stored = next(tensor for tensor in GGUFReader("a.gguf").tensors if tensor.name == "blk.1.ffn_down.weight")
    weight = load(pretrained).stored.weights()["layers.1.mlp.down_proj.weight"].numpy()
    assert stored.tensor_type.name == kind.upper()
    assert (
        abs(quants.dequantize(stored.data, stored.tensor_type) - weight).max()
        <= tolerance * abs(weight).max()
    )
    assert "exists" in command("export", pretrained, "--gguf", "a.gguf")[2]


def test_text_that_the_tokenizer_cannot_encode_is_named_or_skipped(command, small):
    folder = run(small, tokenizer="chars", vocab_size=None, max_steps=1).folder
    arguments = ["evaluate", folder, "--json", "--data", write_jsonl("a.jsonl", ["The a", "The 猫"])]
    assert "a.jsonl: the tokenizer can't encode '猫'" in command(*arguments)[2]
    assert json.loads(command(*arguments, "--skip-bad-records")[1])["tokens"] == len("The a") + 1
