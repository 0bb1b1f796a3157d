import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from llama_small.config.plan import Size, make_architecture
from llama_small.config.settings import Settings
from llama_small.data.augmentation import InputNoise
from llama_small.model.attention import attend_causally
from llama_small.model.building import model_with
from llama_small.model.llama import EMBEDDING, HEAD
from llama_small.recipes import fast
from llama_small.recipes.bigrams import Bigrams
from llama_small.tokenizer.bpe_training import supported_vocab_size
from llama_small.training import attention_logits
from llama_small.training.planning import make_plan
from tests.support import make_trainer


def plan(corpus_tokens=10**12, first_step=0, **values):
    settings = Settings.of(**values)
    return make_plan(settings, make_architecture(settings.model, 32768), Size(corpus_tokens), first_step)


# The swept Muon runs of Marin at these widths: tokens in a batch, and the learning rates.
@pytest.mark.parametrize(
    ("preset", "tokens", "batch", "muon_lr", "head_lr"),
    [("base", 3e9, 2**19, 0.008, 0.0024), ("1b", 2e10, 2**20, 0.004, 0.0012)],
)
def test_long_runs_land_within_twice_the_published_settings(preset, tokens, batch, muon_lr, head_lr):
    ours = plan(preset=preset, max_tokens=tokens)
    wider = math.sqrt(ours.architecture.dim / 256)
    our_muon_lr = fast.MUON_LR * ours.lr * wider
    rescaled = math.sqrt(ours.batch_tokens / batch)
    ratios = {
        "muon": our_muon_lr / (muon_lr * rescaled),
        "head": fast.HEAD_LR * ours.lr * ours.table_lr_ratio / wider / (head_lr * rescaled),
        "timescale of the decay": 1 / (our_muon_lr * ours.weight_decay * ours.steps) / 0.11,
        "beta1": (1 - ours.beta1) / 0.02,
        "beta2": (1 - ours.beta2) / 0.02,
    }
    assert {name: ratio for name, ratio in ratios.items() if not 0.5 <= ratio <= 2} == {}


def test_the_tables_keep_their_learning_rates_on_longer_runs(small):
    def rates(tokens):
        trainer, _, _ = make_trainer(small | {"recipe": "fast", "max_steps": None, "max_tokens": tokens})
        of = {name: optimizer.lr for optimizer in trainer.optimizers for name in optimizer.weights}
        return [of[EMBEDDING], of[HEAD]], of["layers.0.mlp.up_proj.weight"]

    short_tables, short_blocks = rates(1e6)
    long_tables, long_blocks = rates(1e9)
    assert long_tables == pytest.approx(short_tables, rel=0.1)
    assert long_blocks < short_blocks / 3


def test_tokens_grow_in_proportion_to_the_steps():
    assert plan(max_steps=50_000).tokens == 100 * plan(max_steps=500).tokens


def test_only_repeated_text_is_regularized_and_more_so_the_more_it_repeats():
    once, often, very_often = (plan(400_000, epochs=epochs) for epochs in (1, 8, 24))
    assert once.dropout == once.input_noise == once.head_decay == 0
    assert 0 < often.input_noise < very_often.input_noise
    assert 0 < often.dropout < very_often.dropout
    assert plan(10**9, epochs=8).input_noise < often.input_noise / 5
    assert plan(400_000, epochs=8, dropout=0).dropout == 0


def test_an_extension_does_not_start_short_again():
    assert plan(max_steps=10_000).seq_len_at(1000) == 32
    assert plan(max_steps=10_000, first_step=1000).seq_len_at(1000) == 128


def test_a_short_start_cuts_the_same_text_into_quarters(small):
    values = small | {"max_steps": 10}
    _, plain, _ = make_trainer(values)
    _, cut, _ = make_trainer(values | {"short_start": 0.5})
    assert len(cut(4).inputs) == 4 * len(plain(4).inputs)
    assert cut(4).targets.ravel().tolist() == plain(4).targets.ravel().tolist()
    assert cut(5).inputs.tolist() == plain(5).inputs.tolist()


def test_noise_replaces_its_share_with_tokens_that_could_follow():
    pairs = np.array([(token, 10 * token + digit) for token in range(1, 5) for digit in range(3)])
    inputs = np.random.default_rng(0).integers(1, 6, (100, 100))
    noisy = InputNoise(pairs, 0.25).applied(inputs, np.random.default_rng(1))
    is_replaced = noisy != inputs
    assert is_replaced[:, 1:].mean() == pytest.approx(0.25 * 0.8, abs=0.02)  # Nothing ever follows a 5.
    assert (noisy[:, 1:] // 10 == inputs[:, :-1])[is_replaced[:, 1:]].all()


def test_tokens_with_like_successors_start_alike_and_the_head_predicts_those():
    random = np.random.default_rng(0)
    tokens = random.integers(0, 60, 50_000)
    successors = (tokens + 1) % 4 + 4 * random.integers(0, 15, len(tokens))
    bigrams = Bigrams(np.stack([tokens, successors], axis=1), np.full(64, 1 / 64))
    vectors = bigrams.vectors(16, torch.Generator().manual_seed(0))[:60]
    classes = torch.arange(60) % 4
    similarities = F.cosine_similarity(vectors[:, None], vectors, dim=-1)
    is_alike = classes[:, None] == classes
    assert similarities[is_alike].min() > similarities[~is_alike].max()

    embedding = F.pad(vectors, (0, 0, 0, 4)) + 0.5
    guesses = (embedding @ bigrams.head(embedding).T).argmax(1)[:60]
    assert torch.equal(guesses % 4, (classes + 1) % 4)


def test_the_default_vocabulary_shrinks_with_the_text():
    assert [supported_vocab_size(["é" * size], 4096) for size in (10, 500_000, 1_100_000)] == [
        512,
        1024,
        4096,
    ]


def test_attention_logits_are_measured_and_only_heads_over_the_limit_are_clipped(small, monkeypatch):
    monkeypatch.setattr("llama_small.training.step.STEPS_BETWEEN_CHECKS", 1)
    trainer, batches, _ = make_trainer(small | {"recipe": "fast", "heads": 4, "kv_heads": 2})
    batch = batches(0)
    queries = trainer.weights["layers.0.self_attn.q_proj.weight"]
    queries[: len(queries) // 4] *= 1000

    def logits():
        found = []

        def attend(q, k, v):
            scores = q[0] @ k[0, [0, 0, 1, 1]].mT / math.sqrt(q.size(-1))
            found.append(scores.tril().amax((1, 2)))
            return attend_causally(q, k, v)

        model = model_with(trainer.plan.architecture, trainer.weights)
        model(torch.from_numpy(batch.inputs[:1]), attends=[attend] * len(model.layers))
        return found[0].tolist()

    before = logits()
    assert before[0] > 2 * attention_logits.LARGEST_LOGIT
    assert trainer.train_step(batch, lr_scale=0).attention_logit == pytest.approx(before[0], rel=1e-4)
    assert logits() == pytest.approx([attention_logits.LARGEST_LOGIT, *before[1:]], rel=1e-4)
