"""A release of torch may drop any of the private calls that we make for speed."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from llama_small.api import load
from llama_small.execution import foreach
from llama_small.generation import matmuls
from llama_small.model import attention_kernels
from tests.support import ROOT, curve, run

# Each has a test below, or is optional.
KNOWN = {
    "torch._dynamo.config.skip_nnmodule_hook_guards",
    "torch._inductor.compile_fx",
    "torch.ops.mkldnn._linear_pointwise.default",
    "torch.ops.mkldnn._reorder_linear_weight",
    "torch.ops.quantized.linear_dynamic_fp16.default",
    "torch.ops.quantized.linear_prepack_fp16",
}


def test_no_other_private_call_has_crept_in():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "llama_small").rglob("*.py"))
    names = re.findall(r"\btorch(?:\.\w+)+", source)
    assert {name for name in names if re.search(r"\._[a-z]|\.ops\.", name)} <= KNOWN


@pytest.mark.parametrize("recipe", ["llama", "fast"])
def test_training_takes_the_same_steps_without_the_foreach_calls(small, monkeypatch, recipe):
    values = small | {"recipe": recipe, "max_steps": 4, "log_every": 1, "val_bytes": 500}
    run(values, out="with")
    monkeypatch.setattr(foreach, "torch", SimpleNamespace())  # torch's own optimizers still need them.
    run(values, out="without")
    assert curve("without") == pytest.approx(curve("with"), abs=1e-5)


@pytest.mark.parametrize("precision", ["auto", "fp32", "bf16"])
def test_generating_gives_the_same_text_without_the_packed_kernels(pretrained, monkeypatch, precision):
    def text():
        return load(pretrained, device="cpu", precision=precision).generate(
            "The", temperature=0, max_new_tokens=4
        )

    expected = text()
    monkeypatch.setattr(matmuls, "_works", matmuls._works.__wrapped__)
    monkeypatch.setattr(torch.ops, "quantized", SimpleNamespace())
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    assert text() == expected


def test_scoring_gives_the_same_surprisals_without_onednn(pretrained, monkeypatch):
    def surprisals():
        return load(pretrained, device="cpu").score(["The cat sat on the mat."])[0].surprisals

    expected = surprisals()
    monkeypatch.setattr(matmuls, "_works", matmuls._works.__wrapped__)
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    assert surprisals() == pytest.approx(expected, abs=1e-4)


def test_the_softmax_has_a_gradient_without_its_kernel(monkeypatch):
    monkeypatch.delattr(torch, "_softmax_backward_data")
    scores = torch.linspace(-2, 3, 12).view(3, 4).requires_grad_()
    outputs = [attention_kernels._softmax(scores), scores.softmax(-1)]
    assert_close(*(torch.autograd.grad(output.square().sum(), scores) for output in outputs))


def test_without_the_compilers_setting_a_run_is_eager(small, monkeypatch, capsys):
    monkeypatch.setattr("llama_small.execution.compiling._obstacle", lambda device, dtype: None)
    monkeypatch.setattr("llama_small.execution.compiling.torch", SimpleNamespace(__version__="9.0"))
    assert run(small, compile=True, max_steps=1).summary["steps"] == 1
    assert "without torch.compile" in capsys.readouterr().err
