import math

import pytest
import torch
import torch.nn.functional as F

from llama_small.model.attention import attend_causally
from tests.support import make_trainer

SHAPES = [
    {"dim": 96, "heads": 3},
    {"dim": 256, "heads": 4, "kv_heads": 2, "layers": 3},
    {"dim": 96, "heads": 2, "rope_theta": 500_000},
]


def first_model(small, shape):
    trainer = make_trainer(small | {"recipe": "fast", "seq_len": 32} | shape)[0]
    return trainer.experiment.first_model(torch.float32)


def random_tokens(length):
    return torch.randint(259, 400, (64, length), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_a_new_model_expects_a_passage_to_go_on_as_it_did_before(small, shape):
    model = first_model(small, shape)
    twice = random_tokens(12).repeat(1, 2)
    losses = F.cross_entropy(model.logits(model(twice[:, :-1])).mT, twice[:, 1:], reduction="none")
    # The same pairs of tokens, the first time and the second.
    assert losses[:, 12:].mean() < losses[:, :11].mean() - 1


@pytest.mark.parametrize("shape", SHAPES)
@torch.no_grad()
def test_a_new_models_heads_look_one_and_two_tokens_back(small, shape):
    model = first_model(small, shape)
    attention = []

    def attend(q, k, v):
        keys = k.repeat_interleave(q.size(1) // k.size(1), dim=1)
        attention.append((q[:, :, -1:] @ keys.mT / math.sqrt(q.size(-1))).softmax(-1).mean((0, 2)))
        return attend_causally(q, k, v)

    model(random_tokens(32), attends=[attend] * len(model.layers))
    assert (31 - attention[0].argmax(-1))[:2].tolist() == [1, 2]
