"""Replaying a forward and backward pass as one CUDA graph, for models too small to keep a GPU busy."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from llama_small.execution.hardware import Hardware
from llama_small.execution.micro_batches import MicroBatch

# A GPU finishes a block of fewer FLOP than this sooner than Python can launch it.
LAUNCH_BOUND_FLOPS = 5e11


def is_worth_replaying(hardware: Hardware, block_flops: float) -> bool:
    return hardware.may_replay and block_flops < LAUNCH_BOUND_FLOPS


class Replayed:
    """`function` must keep its other tensors, such as weights and gradients, at fixed addresses."""

    def __init__(self, function: Callable[[MicroBatch, Tensor], Tensor]) -> None:
        self._function = function
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._warm: set[object] = set()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor | None], Tensor]] = {}

    def __call__(self, micro_batch: MicroBatch, scale: Tensor) -> Tensor:
        micro_batch = micro_batch._replace(scored=None)  # Its size changes with every batch.
        inputs = _tensors(micro_batch, scale)
        shapes = tuple(None if tensor is None else tensor.shape for tensor in inputs)
        if (
            shapes not in self._warm
        ):  # Compiling, autotuning and cuBLAS's first allocations can't be captured.
            output = self._warm_up(micro_batch, scale)
            self._warm.add(shapes)
            return output
        if shapes not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            own = copy.deepcopy((micro_batch, scale))
            with torch.cuda.graph(graph, self._pool, self._stream):
                self._graphs[shapes] = graph, _tensors(*own), self._function(*own)
        graph, slots, output = self._graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            if slot is not None and tensor is not None:
                slot.copy_(tensor)
        graph.replay()
        return output.clone()

    def _warm_up(self, micro_batch: MicroBatch, scale: Tensor) -> Tensor:
        # Graphs keep their pool to themselves, so beside them this call needs the memory a second time.
        if self._graphs and torch.cuda.mem_get_info()[0] < 2 * torch.cuda.memory_reserved():
            torch.cuda.synchronize()
            self._graphs.clear()
            torch.cuda.empty_cache()
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()  # One whose graphs are gone can't be used again.
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return self._function(micro_batch, scale)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)


def _tensors(micro_batch: MicroBatch, scale: Tensor) -> list[Tensor | None]:
    """Every input, with None in the places of those that are no tensors."""
    values = [scale, *micro_batch, *(micro_batch.packing or ())]
    return [value if isinstance(value, Tensor) else None for value in values]
