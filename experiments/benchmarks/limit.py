"""Prints the machine's limit: its best rate on a large matrix product, in the precision that we train in."""

import json

import torch

from llama_small.config.execution_settings import ExecutionSettings
from llama_small.execution.hardware import choose_device, measure_flops, prepare_hardware

hardware = prepare_hardware(ExecutionSettings(), torch.device(choose_device("auto")))
is_gpu = hardware.device.type == "cuda"
flops = measure_flops(hardware, size=8192 if is_gpu else 2048, repeats=20)
print(
    json.dumps(
        {"name": str(hardware), "gpu": is_gpu, "bf16": hardware.dtype == torch.bfloat16, "flops": flops}
    )
)
