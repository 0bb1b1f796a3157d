"""Own code that keeps or changes its state in ways that ours doesn't."""

from pathlib import Path

import pytest
from torch.testing import assert_close

from llama_small.config.architecture import Architecture
from llama_small.generation.decoder import Decoder, checked_predictor
from llama_small.model.attention_kernels import scaled_dot_product_attention
from llama_small.model.llama import Llama
from tests.support import curve, final_bytes, random_model, run, stop_after

OWN = """
import torch

class Reassigning(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.data = p.data - group["lr"] * p.grad

def averaging(model):
    def centre(norm, inputs, x):
        if norm.training:
            norm.average = 0.5 * norm.average + 0.5 * x.detach().mean((0, 1))
        return x - norm.average

    model.norm.register_buffer("average", torch.zeros(32))
    model.norm.register_forward_hook(centre)
"""


@pytest.fixture
def values(small):
    Path("own.py").write_text(OWN)
    return small | {"max_steps": 4, "log_every": 1, "val_bytes": 500}


def test_an_optimizer_that_assigns_new_data_trains_as_torchs_sgd_does(values):
    ours, theirs = (run(values, optimizer=name, lr=0.1) for name in ("own.py:Reassigning", "torch.optim:SGD"))
    assert curve(ours.folder) == pytest.approx(curve(theirs.folder), abs=1e-5)


def test_a_buffer_that_a_variant_reassigns_resumes_exactly(values):
    values |= {"variant": "own.py:averaging", "micro_batch_size": 4}
    stop_after(2, values | {"out": "resumed"})
    assert final_bytes(run(values, out="resumed").folder) == final_bytes(run(values, out="unbroken").folder)


def test_a_sample_that_fails_costs_one_line_and_not_the_run(values, monkeypatch, capsys):
    monkeypatch.setattr("llama_small.run.recorder.generate", lambda *arguments: 1 / 0)
    assert run(values, eval_every=2).summary["steps"] == 4
    assert capsys.readouterr().err.count("without samples") == 1


def windowed(model):
    def attend(q, k, v):
        return scaled_dot_product_attention(
            q, k, v, q.new_ones(q.size(2), q.size(2)).tril().triu(-200).bool()
        )

    attention = model.layers[0].self_attn
    attention.forward = lambda x, rope, given: type(attention).forward(
        attention, x, rope, attend if x.size(1) > 200 else given
    )


def tokens_only(model):
    model.forward = lambda tokens: Llama.forward(model, tokens)


@pytest.mark.parametrize("variant", [windowed, tokens_only])
def test_the_cache_is_given_up_for_a_model_that_it_would_change(variant):
    model = random_model(Architecture(50, 16, 1, 2, 2, 16, seq_len=400))
    variant(model)
    prompt = [n * n % 50 for n in range(350)]
    expected = model.logits(model(model.frequencies.new_tensor([prompt]).long()))[:, -1]
    assert_close(Decoder(checked_predictor(model), [prompt]).logits(), expected)
