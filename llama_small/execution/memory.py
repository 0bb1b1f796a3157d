"""A micro-batch that fits: from an estimate that needs no trial run, and halved if that was too hopeful."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import psutil
import torch

from llama_small.config.execution_settings import ExecutionSettings
from llama_small.config.plan import Plan
from llama_small.console import say, short
from llama_small.errors import UserError
from llama_small.execution.hardware import Hardware
from llama_small.model.attention_kernels import LONGEST_KEPT
from llama_small.model.fused_loss import chunk_logits
from llama_small.parallel.layout import Layout
from llama_small.parallel.world import World, local_size
from llama_small.process import container_memory

# Larger micro-batches gain no speed. On a CPU they only push activations out of its cache.
CPU_TOKENS_PER_THREAD = 256
CPU_TOKENS = 2048
GPU_TOKENS = 1 << 16
LIBRARY_BYTES = 600e6
USABLE_SHARE = 0.9
# The estimate is rough, so a size that the user chose gets the benefit of the doubt.
CHOSEN_SHARE = 1.25


def memory_needed(
    plan: Plan, settings: ExecutionSettings, hardware: Hardware, ranks: int, sequences: int
) -> float:
    """Bytes on one rank's device, with this many sequences in a micro-batch."""
    model = plan.architecture
    if plan.lora:
        adapters = model.layers * len(plan.lora.targets) * plan.lora.rank * (model.dim + model.hidden_dim)
        state = hardware.dtype.itemsize * model.parameters + 16 * adapters
    else:  # Weight, gradient and the optimizer's moments, all fp32.
        state = (8 + _moment_bytes(plan)) * model.parameters
    state_share = state / (ranks if settings.fsdp else settings.tensor_parallel)
    working = _working_bytes(plan, settings, hardware, sequences)
    if plan.lora and hardware.device.type != "cuda":  # The host's memory is the device's.
        working = max(working, _saving_bytes(plan))
    return LIBRARY_BYTES + state_share + working


def _working_bytes(plan: Plan, settings: ExecutionSettings, hardware: Hardware, sequences: int) -> float:
    """What exists only during a micro-batch."""
    model = plan.architecture
    width = hardware.dtype.itemsize
    split = settings.tensor_parallel
    tokens = max(sequences * plan.sequence_tokens, model.seq_len)
    live_blocks = 2 if settings.recompute else model.layers + 1
    per_token = 8 * model.dim + width * (2 * model.dim + (5 * model.dim + 3 * model.hidden_dim) / split)
    if hardware.device.type == "mps":  # Attention keeps its scores there.
        per_token += 3 * width * model.heads * model.seq_len / split
    elif hardware.device.type == "cpu" and hardware.dtype == torch.bfloat16:
        per_token += width * model.heads * min(model.seq_len, LONGEST_KEPT) / split
    activations = tokens * (live_blocks * per_token + 4 * model.dim * model.layers)
    logits = min(chunk_logits(hardware.device), tokens * model.vocab_size)
    # Without a compiler, the steps between the products are kept too. A CPU scores a few logits at a time.
    logit_bytes = width if hardware.compiles or hardware.device.type == "cpu" else width + 12
    total = activations * (1 if hardware.compiles else 1.6) + logits * logit_bytes
    if plan.lora:  # Frozen weights are in the products' precision already, and have no gradient.
        return total
    casts = live_blocks * model.block_weights * 2 / split if width == 2 else 0
    return total + casts + 8 * model.vocab_size * model.dim


def _moment_bytes(plan: Plan) -> int:
    return 4 if plan.optimizer == "muon" else 8


def _saving_bytes(plan: Plan) -> int:
    """What the host holds to write a run's files: the merged model, or the optimizer's moments."""
    return (4 if plan.lora else _moment_bytes(plan)) * plan.architecture.parameters


def total_memory(device: torch.device) -> float:
    """Of a GPU, or of the host within a container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return min(psutil.virtual_memory().total, container_memory())


def free_memory(device: torch.device) -> float:
    """What other programs leave of it just now."""
    if device.type == "cuda":
        gc.collect()  # In a notebook, an earlier run may still hold its tensors.
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min(psutil.virtual_memory().available, total_memory(device))


def choose_micro_batch(plan: Plan, settings: ExecutionSettings, hardware: Hardware, layout: Layout) -> int:
    """Sequences in each micro-batch, or as many tokens as that many examples have on average."""
    device = hardware.device
    world = layout.world
    if device.type == "cuda":
        _check_host(plan)
        best_tokens = GPU_TOKENS
        total = total_memory(device)
        room = USABLE_SHARE * free_memory(device)
    else:
        best_tokens = max(CPU_TOKENS, CPU_TOKENS_PER_THREAD * torch.get_num_threads())
        total = total_memory(device) / local_size()
        # Not the free memory: the size decides the rounding, and a resumed run must round alike.
        room = USABLE_SHARE * total

    def needed(sequences: int) -> float:
        return memory_needed(plan, settings, hardware, world.size, sequences)

    def fitting(tokens: float) -> int:
        sequences = max(1, int(tokens / plan.sequence_tokens))
        while sequences > 1 and needed(sequences) > room:
            sequences = sequences * 3 // 4
        return sequences

    mine = math.ceil(plan.batch_size / layout.data_size)
    longest_batch = mine * plan.architecture.seq_len
    roomiest = fitting(min(best_tokens, longest_batch))
    most = min(mine, settings.micro_batch_size or roomiest)
    if needed(most) > total * (CHOSEN_SHARE if settings.micro_batch_size else USABLE_SHARE):
        raise UserError(
            f"this run needs about {short(needed(most), 'B')} of memory for each process, which can use "
            f"{short(USABLE_SHARE * total, 'B')}. Try --recompute, --fsdp over several devices, or a "
            f"smaller {'--micro-batch-size' if most > 1 else '--seq-len'} or model."
        )
    # Ranks with unequal GPUs must still make the same number of micro-batches.
    count = world.largest(math.ceil(mine / most))
    if count == 1:  # A batch of longer examples than usual should be one micro-batch too.
        return -world.largest(-max(mine, roomiest))
    return math.ceil(mine / count)  # Equal ones, so that one compiled shape serves all.


def _check_host(plan: Plan) -> None:
    needed = LIBRARY_BYTES + _saving_bytes(plan)
    if needed > (total := total_memory(torch.device("cpu"))):
        raise UserError(
            f"saving this model takes about {short(needed, 'B')} of the host's memory, which has "
            f"{short(total, 'B')}. Use a smaller model, or a machine or job with more memory."
        )


def say_if_memory_is_taken(needed: float, device: torch.device) -> None:
    """`needed` is one process's estimate, of which its libraries are loaded already."""
    processes = 1 if device.type == "cuda" else local_size()
    if processes * (needed - LIBRARY_BYTES) > (free := free_memory(device)):
        say(
            f"This run needs about {short(processes * needed, 'B')} of memory, and {short(free, 'B')} is "
            "free. Close other programs, or pass --recompute or a smaller --micro-batch-size."
        )


class MicroBatchSize:
    def __init__(self, sequences: int, plan: Plan, world: World) -> None:
        self._sequences = sequences
        self._plan = plan
        self._world = world

    @property
    def tokens(self) -> int:
        return round(self._sequences * self._plan.sequence_tokens)

    def halved_until_it_fits[T](self, work: Callable[[], T], undo: Callable[[], None] = lambda: None) -> T:
        while True:
            try:
                return work()
            except (MemoryError, RuntimeError) as error:
                # Other ranks would be waiting in an exchange that this one has left.
                if not is_out_of_memory(error) or self._sequences == 1 or self._world.size > 1:
                    raise
            gc.collect()  # Only here has the error let go of the activations.
            undo()
            self._sequences = math.ceil(self._sequences / 2)
            say(f"Out of memory, so going on with micro-batches of {self._sequences}.")


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an error of its own. These are the words of Linux's, Windows' and MPS's.
    phrases = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
    is_named = any(phrase in str(error) for phrase in phrases)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def out_of_memory_named(advice: str = "Pass --recompute or a smaller --micro-batch-size.") -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(f"the device ran out of memory. {advice}") from None
