"""The forms that a GPU uses, on the CPU. Flash attention's kernel is stood in for by its definition."""

from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import varlen
from torch.testing import assert_close

from llama_small.config.architecture import Architecture
from llama_small.execution.cuda_graphs import Replayed
from llama_small.execution.hardware import Hardware
from llama_small.execution.micro_batches import padding_for_graphs
from llama_small.execution.packed_attention import PaddedAttention, VariableLengthAttention, _is_faithful
from llama_small.model import attention
from llama_small.model.attention import Packing
from llama_small.model.attention_kernels import scaled_dot_product_attention
from tests.support import make_trainer

CPU = Hardware(torch.device("cpu"), torch.float32, compiles=False, may_round=True)
SHAPE = Architecture(vocab_size=9, dim=32, layers=1, heads=4, kv_heads=2, hidden_dim=8, seq_len=700)


def masked(q, k, v, is_visible, cap=None):
    k, v = (part.repeat_interleave(q.size(1) // part.size(1), 1) for part in (k, v))
    scores = q @ k.mT / q.size(-1) ** 0.5
    if cap:
        scores = cap * (scores / cap).tanh()
    return scores.masked_fill(~is_visible, -torch.inf).softmax(-1) @ v


@pytest.fixture
def flash_kernel(monkeypatch):
    """It replaces only the operator, so torch's own function still checks our arguments."""

    def kernel(q, k, v, bounds, key_bounds, longest, longest_keys, is_causal, *options):
        assert bounds.dtype == torch.int32
        assert longest == longest_keys >= bounds.diff().max()
        examples = [
            [part[start:end].transpose(0, 1) for part in (q, k, v)] for start, end in pairwise(bounds)
        ]
        outputs = [F.scaled_dot_product_attention(*example, is_causal=is_causal) for example in examples]
        return torch.cat(outputs, 1).transpose(0, 1), None, None

    monkeypatch.setattr(varlen.torch.ops.torch_attn, "_varlen_attn", kernel)


@pytest.mark.parametrize("form", [PaddedAttention, VariableLengthAttention])
@pytest.mark.parametrize("lengths", [(7,), (3, 9, 1, 6), (40, 1, 1, 1, 2)])
def test_each_example_attends_to_itself_forward_and_backward(flash_kernel, form, lengths):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, sum(lengths), 8, requires_grad=True) for heads in (4, 2, 2)]
    packed = form(SHAPE, CPU)
    packed.expect(Packing.of(lengths))
    ours = packed.attend(*inputs)
    expected = masked(*inputs, torch.block_diag(*(torch.ones(n, n) for n in lengths)).tril().bool())
    assert_close(ours, expected)
    assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in (ours, expected)))


@pytest.mark.parametrize(("window", "cap"), [(600, None), (700, 50)])
def test_flash_attention_never_overrules_an_edit(flash_kernel, monkeypatch, window, cap):
    def edited(q, k, v):
        return masked(q, k, v, torch.ones(q.size(2), q.size(2)).tril().triu(1 - window).bool(), cap)

    assert _is_faithful(VariableLengthAttention(SHAPE, CPU), SHAPE, CPU)
    monkeypatch.setattr(attention, "attend_causally", edited)
    assert not _is_faithful(VariableLengthAttention(SHAPE, CPU), SHAPE, CPU)
    assert _is_faithful(PaddedAttention(SHAPE, CPU), SHAPE, CPU)


def test_a_device_without_the_kernel_is_noticed():
    assert not _is_faithful(VariableLengthAttention(SHAPE, CPU), SHAPE, CPU)


def test_an_option_is_honoured_where_a_plain_call_would_take_our_own_kernel():
    q, k, v = torch.randn(3, 1, 2, 9, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    window = torch.ones(9, 9).tril().triu(-2).bool()
    for options in [{"is_causal": True, "scale": 5.0}, {"attn_mask": window}, {}]:
        expected = F.scaled_dot_product_attention(q, k, v, **options)
        assert_close(scaled_dot_product_attention(q, k, v, **options), expected)


@pytest.mark.parametrize("seq_len", [2, 16, 300, 2048])
def test_padding_for_graphs_gives_few_shapes_and_no_piece_longer_than_an_example(seq_len):
    shapes = set()
    for tokens in range(2048, 4096, 7):
        pieces = padding_for_graphs(tokens, seq_len)
        assert 1 <= min(pieces) <= max(pieces) <= seq_len
        shapes.add((tokens + sum(pieces), len(pieces)))
    assert len(shapes) <= 5


def test_a_graph_gives_the_gradients_of_examples_with_other_lengths(flash_kernel, tuning, monkeypatch):
    """The stand-in for a graph repeats its captured call, and so has the lengths of an earlier batch."""
    values = tuning | {"lora": True, "lora_dropout": 0.1, "batch_size": 4}
    plain, batches, _ = make_trainer(values)
    monkeypatch.setattr("llama_small.execution.objective.packed_attention", VariableLengthAttention)
    trainer = make_trainer(values)[0]
    backpropagate = trainer._forward_backward
    cuda = mock.MagicMock()

    def captured(*inputs):
        if not cuda.graph.called:
            return backpropagate(*inputs)
        loss = torch.zeros(())
        cuda.CUDAGraph.return_value.replay = lambda: loss.copy_(backpropagate(*inputs))
        return loss

    for name in ("Stream", "stream", "current_stream", "graph_pool_handle", "CUDAGraph", "graph"):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    trainer._forward_backward = Replayed(captured)
    trainer._padding = partial(padding_for_graphs, seq_len=trainer.plan.architecture.seq_len)
    for step in range(5):
        ours, expected = (one.train_step(batches(step), 1) for one in (trainer, plain))
        assert_close(ours[:2], expected[:2])
    assert cuda.graph.call_count == 1
    assert len({tuple(batches(step).lengths) for step in range(1, 5)}) > 1
