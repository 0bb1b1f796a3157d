"""--time in a grid: each setting gets the steps that fit into that time, and its shape stays as given."""

from dataclasses import replace
from typing import Any

import torch

from llama_small.config.fields import seconds_in
from llama_small.config.saved import requested_settings
from llama_small.config.settings import ModelSettings, OptimizationSettings, Settings, names_in
from llama_small.config.source_hashes import SOURCE_HASHES
from llama_small.config.tuning_settings import TuningSettings
from llama_small.errors import UserError
from llama_small.execution.hardware import choose_device, prepare_hardware
from llama_small.execution.memory import choose_micro_batch
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World
from llama_small.storage import fingerprint
from llama_small.training.experiment import Experiment
from llama_small.training.request import Request
from llama_small.training.sampled_softmax import flops_per_token
from llama_small.training.timing import block_flops_per_second, measure_pace

# Settings that differ only in these share one measurement. Its noise would pass for an effect of theirs.
COST_NO_TIME = (
    *("scheduler", "warmup", "lr", "table_lr_ratio", "min_lr_ratio", "decay_fraction"),
    *("weight_decay", "beta1", "beta2", "rope_theta", "lora_alpha", "seed"),
)


class Timer:
    def __init__(self, lengths: dict[str, dict[str, Any]], jobs: int) -> None:
        """`lengths` holds what a study has measured, which stands, so that the same command goes on."""
        self.lengths = lengths
        self._jobs = jobs

    def fixed(self, request: Request) -> Settings:
        """Its settings, with ordinary flags in place of --time."""
        settings = request.settings
        key = _speed_key(request)
        if key not in self.lengths:
            threads = torch.get_num_threads()
            torch.set_num_threads(max(1, threads // self._jobs))
            try:
                self.lengths[key] = _measured_length(request)
            finally:
                torch.set_num_threads(threads)
        return Settings.of(**settings.flat() | {"time": None} | self.lengths[key])


def _speed_key(request: Request) -> str:
    settings = request.settings
    names = [
        *names_in(ModelSettings, OptimizationSettings, TuningSettings),
        "tokenizer",
        "vocab_size",
        "time",
    ]
    values = {name: value for name, value in requested_settings(settings).items() if name in names}
    values |= {name: code.fingerprint for name, code in request.own_code.items()}
    return fingerprint(
        {name: value for name, value in values.items() if name not in COST_NO_TIME}, SOURCE_HASHES
    )


def _measured_length(request: Request) -> dict[str, Any]:
    settings = request.settings
    execution = settings.execution
    seconds = seconds_in(settings.length.time or "")
    device = torch.device(choose_device(execution.device))
    layout = Layout(World(device))

    def with_flags(**flags: Any) -> Settings:
        return Settings.of(**settings.flat() | {"time": None, "warmup": "0"} | flags)

    # A first guess, from which the recipe takes its batch size.
    plan = request.provisional_plan()
    flops = seconds * block_flops_per_second(plan.architecture, prepare_hardware(execution, device))
    tokens = max(1, round(flops / flops_per_token(plan, 0)))
    flags = {"read_tokens": settings.length.read_tokens or 2 * tokens}
    guess = replace(request, settings=with_flags(**flags, max_tokens=tokens))
    experiment = Experiment(guess, guess.open_data())

    plan = experiment.plan
    hardware = prepare_hardware(execution, device, plan)
    with torch.random.fork_rng(devices=[]):
        pace = measure_pace(
            experiment, hardware, layout, choose_micro_batch(plan, execution, hardware, layout)
        )
    flags["batch_size"] = plan.batch_size
    if hardware.compiles:
        flags["compile"] = True
    steps = plan.steps
    for _ in range(3):  # Validation's share depends on the length.
        trial = experiment.with_settings(with_flags(**flags, max_steps=steps))
        steps = int(steps * seconds / pace.run_seconds(trial))
        if not steps:
            raise UserError(
                "--time is too short for a step and a validation. Give it longer, or lower --val-bytes."
            )
    return flags | {"max_steps": steps}
