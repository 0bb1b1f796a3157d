import pytest
import torch

from llama_small.config.architecture import Architecture
from llama_small.config.generation import GenerationSettings
from llama_small.generation import decoding
from llama_small.generation.sampling import choose
from tests.support import random_model


def test_a_full_context_keeps_its_last_half():
    model = random_model(Architecture(50, dim=16, layers=1, heads=2, kv_heads=1, hidden_dim=16, seq_len=8))
    ids, window = [3, 4, 5], [3, 4, 5]
    for _ in range(20):
        window = window[-4:] if len(window) > 8 else window
        ids.append(int(model.logits(model(torch.tensor([window])))[0, -1].argmax()))
        window.append(ids[-1])
    greedy = GenerationSettings(temperature=0, max_new_tokens=20)
    assert list(decoding.generate_ids(model, ids[:3], -1, greedy)) == ids[3:]


@pytest.mark.parametrize("prompt", ["", "The", "🙂", "é🙂漢"])
def test_text_streams_in_whole_characters(tokenizer, monkeypatch, prompt):
    text = " 漢字🙂é漢 a  b\n🙂🙂"
    ids = tokenizer.encode(prompt + text)[len(tokenizer.encode(prompt)) :]
    monkeypatch.setattr(decoding, "generate_ids", lambda *arguments: ids)
    assert "".join(decoding.generate_text(None, tokenizer, prompt, GenerationSettings())) == text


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
    logits, generator = torch.tensor([0.1, 0.6, 0.3]).log(), torch.Generator().manual_seed(0)
    settings = GenerationSettings(**values)
    draws = torch.tensor([choose(logits, settings, generator) for _ in range(3000)])
    assert (draws.bincount() / 3000).tolist() == pytest.approx(expected, abs=0.025)
