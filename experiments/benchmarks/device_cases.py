"""One measurement for busy.py or gpu.py, in a process of its own: device_cases.py NAME JSON."""

import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import count
from typing import Any

import llama_small  # isort: skip. Before torch, as in the commands.
import torch

from llama_small.api import load
from llama_small.config.architecture import Architecture
from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.settings import Settings
from llama_small.data.dataset import validation_tokens
from llama_small.execution.cuda_graphs import Replayed
from llama_small.execution.hardware import choose_device, prepare_hardware
from llama_small.execution.memory import choose_micro_batch, memory_needed, total_memory
from llama_small.generation.decoder import Decoder, Predictor
from llama_small.generation.fused_decoder import FusedLlama
from llama_small.model.building import model_with
from llama_small.model.llama import Llama
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.training.experiment import Experiment
from llama_small.training.request import Request
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.step import Trainer

WARMING_STEPS = 5  # They compile, and capture a CUDA graph.
TINY = Architecture(4096, dim=256, layers=4, heads=8, kv_heads=8, hidden_dim=512, seq_len=128)
SMOLLM2_135M = Architecture(49_152, dim=576, layers=30, heads=9, kv_heads=3, hidden_dim=1536, seq_len=128)


def make_trainer(values: dict[str, Any]) -> tuple[Trainer, int]:
    """And its micro-batch's size."""
    request = Request.of(Settings.of(**values))
    experiment = Experiment(request, request.open_data())
    execution = request.settings.execution
    device = torch.device(choose_device(execution.device))
    hardware = prepare_hardware(execution, device, experiment.plan)
    layout = Layout(World(device))
    size = choose_micro_batch(experiment.plan, execution, hardware, layout)
    return Trainer(experiment, hardware, layout, size), size


def machine() -> dict[str, Any]:
    hardware = prepare_hardware(ExecutionSettings(), torch.device(choose_device("auto")))
    return {
        "hardware": str(hardware),
        "memory_bytes": total_memory(hardware.device),
        "gpus": torch.cuda.device_count(),
        "torch": torch.__version__,
        "llama_small": llama_small.__version__,
    }


def training(
    values: dict[str, Any], memory_share: float | None = None, warming_steps: int = WARMING_STEPS
) -> dict[str, Any]:
    """`memory_share` of the estimate is all that the GPU may give, which forces the micro-batch to halve."""
    began = time.perf_counter()
    trainer, size = make_trainer(values)
    plan = trainer.plan
    device = trainer.hardware.device
    is_gpu = device.type == "cuda"
    estimate = memory_needed(plan, trainer.experiment.settings.execution, trainer.hardware, 1, size)
    if memory_share and is_gpu:
        torch.cuda.set_per_process_memory_fraction(memory_share * estimate / total_memory(device))
    batches = trainer.experiment.data.batches(plan)
    schedule = trainer.experiment.schedule

    def steps(numbers: range) -> list[Any]:
        stats = [trainer.train_step(batches(number), schedule(number)) for number in numbers]
        float(stats[-1].grad_norm)  # Reading it waits for the device.
        return stats

    warming = steps(range(min(warming_steps, plan.steps - 2)))
    warmed = time.perf_counter()
    timed = steps(range(len(warming), plan.steps - 1))
    speed = sum(stats.tokens for stats in timed) / (time.perf_counter() - warmed)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_reserved() if is_gpu else resident
    with torch.profiler.profile() as profile:
        steps(range(plan.steps - 1, plan.steps))
    return {
        "hardware": str(trainer.hardware),
        "seconds_to_warm_up": warmed - began,
        "tokens_per_second": speed,
        "utilization": speed * flops_per_token(plan, len(warming)) / trainer.hardware.peak_flops(),
        "launches_in_a_step": sum("Launch" in event.name for event in profile.events()),
        "is_replayed": isinstance(trainer._forward_backward, Replayed),
        "attention_over_examples": type(trainer._objective._packed).__name__ if plan.example_tokens else None,
        "micro_batch_size": [size, round(trainer._micro_batch.tokens / plan.sequence_tokens)],
        "estimated_bytes": estimate,
        "peak_bytes": peak,
        "last_loss": statistics.fmean(float(stats.loss) for stats in timed[-5:]),
        "skipped_steps": sum(int(stats.skipped) for stats in warming + timed),
    }


def examples_of_steps(values: dict[str, Any]) -> list[Any]:
    """As tuning_peer.py takes them."""
    request = Request.of(Settings.of(**values))
    experiment = Experiment(request, request.open_data())
    batches = map(experiment.data.batches(experiment.plan), range(experiment.plan.steps))
    return [[(x[:n].tolist(), y[:n].tolist()) for x, y, n in zip(*batch, strict=True)] for batch in batches]


def generation(model: str, new_tokens: int) -> dict[str, float]:
    speeds = {}
    for precision in ("auto", "fp16", "fp32"):
        loaded = load(model, precision=precision)
        loaded.generate("Warm", max_new_tokens=2)
        for prompts in (1, 32):
            began = time.perf_counter()
            completions = loaded.complete(list(map(str, range(prompts))), max_new_tokens=new_tokens)
            tokens = sum(completion.tokens for completion in completions)
            speeds[f"{precision}, {prompts} at once"] = tokens / (time.perf_counter() - began)
    return speeds


def beside_a_busy_process(seconds: float, compile: bool) -> dict[str, list[float]]:
    """For each kind of work, its tokens per second alone, and beside a process that never rests."""
    common = {"device": "cpu", "compile": compile, "max_documents": 100, "val_bytes": "8KiB"}
    tiny = make_trainer(common)[0]
    kinds = {
        "training tiny": _training_work(tiny),
        "training width 64": _training_work(make_trainer(common | {"dim": 64, "heads": 4})[0]),
        "evaluating tiny": _evaluating_work(tiny),
        "decoding tiny": _decoding_work(TINY),
        "decoding 135M": _decoding_work(SMOLLM2_135M),
    }
    speeds = {name: [_speed(work, seconds)] for name, work in kinds.items()}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            for name, work in kinds.items():
                speeds[name].append(_speed(work, seconds))
        finally:
            neighbour.kill()
    return speeds


def _speed(work: Callable[[], int], seconds: float) -> float:
    work()
    began = time.perf_counter()
    tokens = work()
    while time.perf_counter() - began < seconds:
        tokens += work()
    return tokens / (time.perf_counter() - began)


def _training_work(trainer: Trainer) -> Callable[[], int]:
    batch = trainer.experiment.data.batches(trainer.plan)(0)

    def work() -> int:
        trainer.step = 0  # A run's last steps do more work.
        return trainer.train_step(batch, lr_scale=0.01).tokens

    return work


def _evaluating_work(trainer: Trainer) -> Callable[[], int]:
    def work() -> int:
        trainer.validate()
        return validation_tokens(trainer.experiment.data)

    return work


def _decoding_work(shape: Architecture) -> Callable[[], int]:
    weights = {name: torch.full(weight.shape, 0.01) for name, weight in Llama(shape).named_parameters()}
    hardware = prepare_hardware(ExecutionSettings(), torch.device("cpu"))
    decoder = Decoder(Predictor(FusedLlama(model_with(shape, weights), hardware)), [[1]])
    positions = count(1)

    @torch.inference_mode()
    def work() -> int:
        decoder.logits()
        decoder.append(0, 1)
        if next(positions) % (shape.seq_len - 1) == 0:
            decoder.restart(0, [1])
        return 1

    return work


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
