"""Each layer, forward and backward, against transformers or its formula."""

import pytest
import torch
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

from llama_small.config.architecture import PRESETS, Architecture
from llama_small.config.model_config import CONFIG_NAMES
from llama_small.model.attention import attend_causally
from llama_small.model.dropout import Dropout
from llama_small.model.llama import Llama, rope_at, rope_frequencies, rotate
from llama_small.model.probes import MINIATURE_LOGITS, is_plain_llama, miniature
from llama_small.model_io.writing import stored_name
from tests.support import random_model


def architecture(**changes):
    shape = {
        "vocab_size": 50,
        "dim": 32,
        "layers": 2,
        "heads": 4,
        "kv_heads": 2,
        "hidden_dim": 40,
        "seq_len": 24,
    }
    return Architecture(**shape | changes)


def their_config(shape):
    return LlamaConfig(**{theirs: getattr(shape, ours) for ours, theirs in CONFIG_NAMES.items()})


def assert_same_function(ours, theirs, *inputs, tolerance=1e-10):
    """Equal outputs, and equal gradients of a random projection of them."""
    first, second = ours(), theirs()
    direction = torch.randn(first.shape, dtype=first.dtype, generator=torch.Generator().manual_seed(1))
    assert_close(first, second, atol=tolerance, rtol=tolerance)
    gradients = [torch.autograd.grad(output, inputs, direction) for output in (first, second)]
    assert_close(*gradients, atol=tolerance, rtol=tolerance)


def activations(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True)


@pytest.fixture
def block():
    return random_model(architecture(), torch.float64).layers[0]


def test_rms_norm_follows_its_formula(block):
    norm, x = block.input_layernorm, activations(2, 5, 32)
    assert_same_function(
        lambda: norm(x),
        lambda: norm.weight * x / ((x * x).mean(-1, keepdim=True) + 1e-5).sqrt(),
        x,
        norm.weight,
    )


def test_swiglu_follows_its_formula(block):
    x, (gate, up, down) = activations(2, 5, 32), block.mlp.parameters()

    def formula():
        return (x @ gate.T / (1 + (-x @ gate.T).exp()) * (x @ up.T)) @ down.T

    assert_same_function(lambda: block.mlp(x), formula, x, gate, up, down)


def test_rope_matches_transformers_over_the_whole_context():
    shape, x = architecture(seq_len=2048), activations(1, 4, 2048, 8)
    cos, sin = modeling_llama.LlamaRotaryEmbedding(their_config(shape))(x, torch.arange(2048)[None])
    theirs = lambda: modeling_llama.apply_rotary_pos_emb(x, x, cos, sin)[0]  # noqa: E731
    assert_same_function(
        lambda: rotate(x, rope_at(torch.arange(2048)[None], rope_frequencies(shape))),
        theirs,
        x,
        tolerance=1e-6,
    )


def attention_formula(q, k, v):
    k, v = (part[:, torch.arange(q.size(1)) // (q.size(1) // k.size(1))] for part in (k, v))
    weights = (torch.einsum("bhtd,bhsd->bhts", q, k) / q.size(-1) ** 0.5).exp().tril()
    return weights / weights.sum(-1, keepdim=True) @ v


@pytest.mark.parametrize("length", [1, 7, 300])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_attention_follows_its_formula(length, kv_heads):
    q, kv = activations(2, 4, length, 8), activations(2, 2, kv_heads, length, 8)
    assert_same_function(
        lambda: attend_causally(q, *kv), lambda: attention_formula(q, *kv), q, kv, tolerance=1e-10
    )


@pytest.mark.parametrize(
    ("length", "kv_heads", "traced"), [(1, 4, False), (128, 1, False), (300, 2, True), (1200, 2, False)]
)
def test_attention_in_bf16_blocks_follows_the_formula_forward_and_backward(length, kv_heads, traced):
    q, kv = activations(2, 4, length, 8), activations(2, 2, kv_heads, length, 8)
    ours = torch.compile(attend_causally, backend="aot_eager", fullgraph=True) if traced else attend_causally
    results = [
        [output, *torch.autograd.grad(output, (q, kv), q.detach())]
        for output in (ours(q.bfloat16(), *kv.bfloat16()).double(), attention_formula(q, *kv))
    ]
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() <= 0.015 * expected.norm() + 1e-9


@pytest.mark.parametrize(("kv_heads", "tied"), [(1, False), (2, True), (4, False)])
def test_the_model_matches_transformers_forward_and_backward(kv_heads, tied):
    shape = architecture(kv_heads=kv_heads, tie_embeddings=tied)
    ours, theirs = random_model(shape), LlamaForCausalLM(their_config(shape))
    for name, weight in ours.named_parameters():
        theirs.get_submodule(stored_name(name).removesuffix(".weight")).weight = weight
    theirs.lm_head.weight = ours.head_layer.weight
    tokens = torch.arange(48).view(2, 24) * 7 % 50
    assert shape.parameters == theirs.num_parameters()
    assert_same_function(
        lambda: ours.logits(ours(tokens)), lambda: theirs(tokens).logits, *ours.parameters(), tolerance=1e-3
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_the_parameter_count_is_that_of_the_weights(preset):
    shape = Architecture(vocab_size=1000, **PRESETS[preset])
    assert shape.parameters == sum(weight.numel() for weight in Llama(shape).parameters())


def test_dropout_keeps_the_mean_and_depends_only_on_a_sequences_key():
    def dropout(x, keys, rate):
        module = Dropout(rate)
        module.keys = keys
        return module(x)

    x, keys = torch.ones(4, 128, 256), torch.tensor([0, 1, 2, -7], dtype=torch.int32)
    dropped = dropout(x, keys, 0.25)
    assert float((dropped == 0).float().mean()) == pytest.approx(0.25, abs=0.005)
    assert float(dropped.mean()) == pytest.approx(1, abs=0.01)
    assert float(((dropped[0] == 0) & (dropped[1] == 0)).float().mean()) == pytest.approx(0.25**2, abs=0.005)
    assert torch.equal(dropout(x[2:], keys[2:], 0.25), dropped[2:])


@pytest.mark.parametrize("tied", [False, True])
def test_the_logits_that_tell_a_plain_llama_are_those_of_transformers(tied):
    ours, tokens = miniature(architecture(tie_embeddings=tied))
    theirs = LlamaForCausalLM(their_config(ours.architecture))
    theirs.load_state_dict(
        {stored_name(name): weight for name, weight in ours.named_parameters()}, strict=not tied
    )
    assert theirs(tokens).logits[0, -1].tolist() == pytest.approx(MINIATURE_LOGITS[tied], abs=1e-5)
    assert is_plain_llama(architecture(tie_embeddings=tied, seq_len=4096))


@pytest.mark.parametrize(
    ("place", "edit"),
    [
        ("Llama.logits", lambda model, hidden: 30 * (model.lm_head(hidden) / 30).tanh()),
        ("RMSNorm.forward", lambda norm, x: torch.nn.functional.layer_norm(x, x.shape[-1:], norm.weight)),
        ("SwiGLU.forward", lambda mlp, x: mlp.down_proj(mlp.gate_proj(x).relu() * mlp.up_proj(x))),
        ("rotate", lambda x, rope: x),
        (
            "attend_causally",
            lambda q, k, v: attend_causally(q, k * (torch.arange(k.size(2)) > 7)[:, None], v),
        ),
    ],
)
def test_an_edit_to_the_model_is_noticed(place, edit, monkeypatch):
    monkeypatch.setattr(f"llama_small.model.llama.{place}", edit)
    assert not is_plain_llama(architecture())


def test_an_edit_to_the_tied_head_or_a_long_window_is_noticed(monkeypatch):
    def windowed(q, k, v):
        mask = torch.ones(q.size(2), q.size(2), dtype=torch.bool).tril().triu(-999)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    with monkeypatch.context() as patch:
        patch.setattr("llama_small.model.attention.attend_causally", windowed)
        assert is_plain_llama(architecture(seq_len=1000))
        assert not is_plain_llama(architecture(seq_len=1001))
    monkeypatch.setattr(
        Llama, "logits", lambda model, x: x @ model.head_layer.weight.T / (1 if model.lm_head else 4)
    )
    assert is_plain_llama(architecture())
    assert not is_plain_llama(architecture(tie_embeddings=True))
