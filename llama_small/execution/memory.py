"""A micro-batch that fits, from an estimate that needs no trial run and so is the same on every resume."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from llama_small.config.plan import Plan
from llama_small.config.settings import ExecutionSettings
from llama_small.console import short
from llama_small.errors import UserError
from llama_small.execution.hardware import Hardware
from llama_small.model.attention import LONGEST_KEPT
from llama_small.model.fused_loss import chunk_logits
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import local_size

# More tokens in a pass than these gain no speed. On a CPU they only push activations out of its cache.
CPU_TOKENS_PER_THREAD, CPU_TOKENS, GPU_TOKENS = 256, 2048, 1 << 16
LIBRARY_BYTES = 600e6
USABLE_SHARE = 0.9


def memory_needed(
    plan: Plan, settings: ExecutionSettings, hardware: Hardware, ranks: int, rows: int
) -> float:
    """Bytes on one rank, with `rows` in a pass."""
    model, width, split = plan.architecture, hardware.dtype.itemsize, settings.tensor_parallel
    # Weight, gradient and the optimizer's one or two moments, all fp32; or a frozen weight and its merge.
    per_weight = width + 4 if plan.lora else 12 if plan.optimizer == "muon" else 16
    state = model.parameters * per_weight / (ranks if settings.fsdp else split)
    tokens = max(rows * plan.sequence_tokens, model.seq_len)
    live_blocks = 2 if settings.recompute else model.layers + 1
    casts = live_blocks * model.block_weights * 2 / split if width == 2 and not plan.lora else 0
    per_token = 8 * model.dim + width * (2 * model.dim + (5 * model.dim + 3 * model.hidden_dim) / split)
    if hardware.device.type == "mps":  # Attention keeps its scores there.
        per_token += 3 * width * model.heads * model.seq_len / split
    elif hardware.device.type == "cpu" and hardware.dtype == torch.bfloat16:
        per_token += width * model.heads * min(model.seq_len, LONGEST_KEPT) / split
    activations = tokens * (live_blocks * per_token + 4 * model.dim * model.layers)
    logits = min(chunk_logits(hardware.device), tokens * model.vocab_size)
    head = 8 * model.vocab_size * model.dim + logits * (width if hardware.compiles else width + 12)
    return LIBRARY_BYTES + state + casts + activations * (1 if hardware.compiles else 1.6) + head


def choose_micro_batch(plan: Plan, settings: ExecutionSettings, hardware: Hardware, layout: Layout) -> int:
    """Rows in each pass. Passes are equal, so one compiled shape serves all; the last may be padded."""
    if hardware.device.type == "cuda":
        tokens, memory = GPU_TOKENS, torch.cuda.get_device_properties(hardware.device).total_memory
    else:
        tokens = max(CPU_TOKENS, CPU_TOKENS_PER_THREAD * torch.get_num_threads())
        memory = psutil.virtual_memory().total / local_size()

    def needed(rows: int) -> float:
        return memory_needed(plan, settings, hardware, layout.world.size, rows)

    my_rows = math.ceil(plan.batch_size / layout.data_size)
    most = min(my_rows, settings.micro_batch_size or max(1, int(tokens / plan.sequence_tokens)))
    while not settings.micro_batch_size and most > 1 and needed(most) > USABLE_SHARE * memory:
        most = most * 3 // 4
    # The estimate is rough, so a size that the user chose gets the benefit of the doubt.
    if needed(most) > memory * (1.25 if settings.micro_batch_size else USABLE_SHARE):
        raise UserError(
            f"this run needs about {short(needed(most), 'B')} of memory for each process, which can use "
            f"{short(USABLE_SHARE * memory, 'B')}. Try --recompute, --fsdp over several devices, or a "
            f"smaller {'--micro-batch-size' if most > 1 else '--seq-len'} or model."
        )
    # Ranks with unequal GPUs must still make the same number of passes.
    return math.ceil(my_rows / layout.world.largest(math.ceil(my_rows / most)))


@contextmanager
def out_of_memory_named() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an error of its own.
        is_named = "can't allocate memory" in str(error) or "out of memory" in str(error)
        if not (is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        raise UserError(
            "the device ran out of memory. Pass --recompute or a smaller --micro-batch-size."
        ) from None
