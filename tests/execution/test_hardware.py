"""What is chosen on machines that aren't at hand, from what torch would say on them."""

import dataclasses
import os
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch.torch_version import TorchVersion

from llama_small.config.execution_settings import ExecutionSettings
from llama_small.errors import UserError
from llama_small.execution import gpus, hardware
from llama_small.execution.compiling import CompileError
from llama_small.execution.cuda_graphs import Replayed
from llama_small.execution.hardware import Hardware, choose_device, prepare_hardware
from llama_small.execution.micro_batches import MicroBatch
from llama_small.process import WAITING_VARIABLES, let_idle_threads_sleep
from tests.support import ROOT, make_trainer

CPU = torch.device("cpu")
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def _fresh_choice(monkeypatch):
    monkeypatch.setattr(hardware, "best_device", gpus.best_device.__wrapped__)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.fixture
def cuda(monkeypatch):
    """A T4 under the CUDA 13 build."""
    fake = mock.MagicMock()
    fake.get_arch_list.return_value = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]
    fake.get_device_capability.return_value = (7, 5)
    fake.is_bf16_supported = lambda including_emulation: fake.get_device_capability()[0] >= 8
    monkeypatch.setattr(torch, "cuda", fake)
    monkeypatch.setattr(torch.backends, "cuda", mock.MagicMock())
    monkeypatch.setattr(torch, "set_float32_matmul_precision", mock.Mock())
    return fake


@pytest.mark.parametrize(
    ("capability", "device"),
    [
        ((6, 1), "cpu"),
        ((7, 0), "cpu"),
        ((7, 5), "cuda"),
        ((8, 9), "cuda"),
        ((11, 0), "cpu"),
        ((13, 0), "cuda"),
    ],
)
def test_a_gpu_is_used_if_torch_has_kernels_for_it(cuda, capsys, capability, device):
    cuda.get_device_capability.return_value = capability
    assert choose_device("auto") == device
    assert capsys.readouterr().err.count("has no kernels") == (device == "cpu")


@pytest.mark.parametrize(("is_built", "reason"), [(False, "without CUDA"), (True, "Update the driver")])
def test_a_gpu_that_torch_cannot_see_gets_one_line(cuda, capsys, monkeypatch, is_built, reason):
    cuda.is_available.return_value = False
    torch.backends.cuda.is_built.return_value = is_built
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "_has_nvidia_gpu", lambda: True)
    assert choose_device("auto") == "cpu"
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    with pytest.raises(UserError, match=reason):
        choose_device("cuda")


@pytest.mark.parametrize(("version", "device"), [("2.12.1", "cpu"), ("2.13.0", "mps"), ("3.0.0+abc", "mps")])
def test_mps_is_used_where_torch_is_right_on_it(monkeypatch, capsys, version, device):
    monkeypatch.setattr(gpus, "_has_nvidia_gpu", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch, "ones", mock.Mock())
    assert choose_device("auto") == device
    assert ("Upgrade" in capsys.readouterr().err) == (device == "cpu")


@pytest.mark.parametrize(
    ("capability", "dtype"), [((6, 1), torch.float32), ((7, 5), torch.float16), ((9, 0), torch.bfloat16)]
)
def test_a_gpu_gets_its_fastest_precision_and_no_cudnn_attention(cuda, capability, dtype):
    cuda.get_device_capability.return_value = capability
    assert prepare_hardware(ExecutionSettings(), CUDA).dtype == dtype
    torch.backends.cuda.enable_cudnn_sdp.assert_called_with(False)


@pytest.mark.parametrize(("name", "flops"), [("NVIDIA A100-SXM4-40GB", 312e12), ("NVIDIA RTX A1000", 1)])
def test_a_data_sheet_is_used_only_for_its_own_gpu(cuda, monkeypatch, name, flops):
    cuda.get_device_name.return_value = name
    monkeypatch.setattr(hardware, "measure_flops", lambda *arguments, **options: 1)
    assert Hardware(CUDA, torch.bfloat16, compiles=False, may_round=True).peak_flops() == flops


@pytest.mark.parametrize(
    ("cpu", "dtype"),
    [
        ({"cpu_name": "AMD EPYC 7B13"}, torch.float32),
        ({"cpu_name": "AMD EPYC 9B45", "avx512_bf16": True}, torch.bfloat16),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True}, torch.float32),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_tile": True}, torch.bfloat16),
    ],
)
def test_a_cpu_gets_its_fastest_precision(monkeypatch, cpu, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert prepare_hardware(ExecutionSettings(), CPU).dtype == dtype


def test_a_job_is_compiled_if_it_is_long_or_the_user_says_so(small, monkeypatch):
    monkeypatch.setattr(hardware, "prepare_compiler", lambda device, dtype: None)
    brief = make_trainer(small)[0].plan
    long = dataclasses.replace(brief, steps=10**6)
    for flag, expected in [(None, [False, True]), (True, [True, True]), (False, [False, False])]:
        settings = ExecutionSettings(compile=flag)
        assert [prepare_hardware(settings, CPU, plan).compiles for plan in (brief, long)] == expected


def test_a_failure_of_the_compiler_is_one_line(monkeypatch):
    compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic: compile(function, backend=lambda *_: 1 / 0)
    )
    compiled = Hardware(CPU, torch.float32, compiles=True, may_round=True).compiled(lambda x: x + 1)
    with pytest.raises(CompileError, match=r"ZeroDivisionError: division by zero.*--no-compile"):
        compiled(torch.ones(1))


@pytest.mark.parametrize(("free", "expected"), [(1e9, [0, 1, 0, 1, 2]), (9e9, [0, 1, 1, 2])])
def test_where_memory_is_short_no_graph_holds_any_while_a_new_shape_warms_up(cuda, free, expected):
    class Graph:
        def replay(self):
            pass

    def new_graph():
        alive.add(graph := Graph())
        return graph

    def step(micro_batch, scale):
        graphs_at_each_call.append(len(alive))
        return scale

    alive = weakref.WeakSet()
    graphs_at_each_call = []
    cuda.CUDAGraph = new_graph
    cuda.mem_get_info.return_value = (free, 10e9)
    cuda.memory_reserved.return_value = 1e9
    cuda.graph = lambda *arguments: mock.MagicMock()  # A mock's record of its calls would keep them alive.
    replayed = Replayed(step)
    for size in [1] * 5 + [2] * 5 + [1, 2, 1]:
        replayed(MicroBatch(torch.ones(size), torch.ones(size)), torch.ones(()))
    # A call and a capture for each shape. If the first was dropped, it is captured again.
    assert graphs_at_each_call == expected


@pytest.mark.parametrize(
    "own", [{"OMP_WAIT_POLICY": "ACTIVE"}, {"GOMP_SPINCOUNT": "5"}, {"KMP_BLOCKTIME": "1"}]
)
def test_threads_sleep_unless_the_user_chose_otherwise(own):
    with mock.patch.dict(os.environ, own, clear=True):
        let_idle_threads_sleep()
        assert dict(os.environ) == own


def test_the_wait_policy_is_set_before_torch_can_load():
    script = "import llama_small, os, sys; print(os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)"
    clean = {name: value for name, value in os.environ.items() if name not in WAITING_VARIABLES}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=clean, text=True)
    assert output.split() == ["PASSIVE", "False"]
