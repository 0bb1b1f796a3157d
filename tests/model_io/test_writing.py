from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer

from llama_small.config.generation_settings import GenerationSettings
from llama_small.config.settings import Settings
from llama_small.data.text.corpus import open_corpus
from llama_small.errors import UserError
from llama_small.generation.batching import generate
from llama_small.generation.decoder import Predictor
from tests.support import events, load_model, make_documents, run


@pytest.mark.parametrize(
    ("kv_heads", "tied", "recipe"), [(1, False, "fast"), (2, True, "fast"), (4, False, "llama")]
)
def test_transformers_opens_trained_weights_and_gives_our_ids_logits_and_text(small, kv_heads, tied, recipe):
    folder = run(
        small, kv_heads=kv_heads, tie_embeddings=tied, recipe=recipe, seq_len=48, max_steps=30
    ).folder
    ours, tokenizer = load_model(folder)
    theirs, report = AutoModelForCausalLM.from_pretrained(folder / "best", output_loading_info=True)
    assert not any(report.values())

    text = " " + " ".join(make_documents(3, seed=9))
    ids = AutoTokenizer.from_pretrained(folder / "best")(text, return_tensors="pt").input_ids
    assert ids[0].tolist() == [tokenizer.bos_id, *tokenizer.encode(text)]
    with torch.no_grad():
        assert (ours.logits(ours(ids[:, :48])) - theirs(ids[:, :48]).logits).abs().max() < 1e-4
    greedy = GenerationSettings(temperature=0, max_new_tokens=40)
    expected = theirs.generate(ids[:, :8], max_new_tokens=40, do_sample=False)[0, 8:].tolist()
    assert [
        update.token for update in generate(Predictor(ours), tokenizer, [ids[0, :8].tolist()], greedy)
    ] == expected


def test_rescoring_best_with_transformers_gives_its_recorded_scores(small):
    result = run(small, eval_every=4, keep=1)
    corpus = open_corpus(Settings.of(**small).data)
    model = AutoModelForCausalLM.from_pretrained(result.folder / "best")
    tokens = torch.from_numpy(corpus.validation.tokens.astype(np.int64))
    with torch.no_grad():
        logits = torch.cat([model(row[None]).logits[0] for row in tokens[:-1].split(16)])
    loss = torch.nn.functional.cross_entropy(logits, tokens[1:]).item()
    text_bytes = sum(len(section.text.encode()) for section in corpus.validation_text.sections())

    best = min(events(result.folder, "val_loss"), key=lambda event: event["val_loss"])
    assert result.summary["best_val_loss"] == best["val_loss"] == pytest.approx(loss, abs=1e-5)
    assert best["val_perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)
    assert best["val_bits_per_byte"] == pytest.approx(loss * len(logits) / np.log(2) / text_bytes, rel=1e-5)
    assert best["val_accuracy"] == pytest.approx((logits.argmax(1) == tokens[1:]).float().mean().item())


def test_a_cut_weights_file_is_named(small):
    weights = run(small).folder / "best" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(UserError, match="cut short or damaged"):
        load_model(weights.parent)


def test_the_model_card_has_the_best_scores_and_no_folder_of_this_machine(small):
    result = run(small, eval_every=4)
    card = ModelCard.load(result.folder / "best" / "README.md")
    assert card.data.library_name == "transformers"
    assert f"| {result.summary['best_val_loss']:.4f} |" in card.text
    assert "`documents.jsonl`" in card.text
    assert str(Path(small["data"]).parent) not in card.content
