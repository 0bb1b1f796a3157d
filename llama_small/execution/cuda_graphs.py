"""Replaying a forward and backward pass as one CUDA graph, for models too small to keep a GPU busy."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llama_small.execution.hardware import Hardware
from llama_small.execution.micro_batches import MicroBatch

# Compiling, autotuning and cuBLAS's first allocations can't be captured.
CALLS_BEFORE_CAPTURE = 3
# A GPU finishes a block of fewer FLOP than this sooner than Python can launch it.
LAUNCH_BOUND_FLOPS = 5e11


def is_worth_replaying(hardware: Hardware, block_flops: float) -> bool:
    return hardware.may_replay and block_flops < LAUNCH_BOUND_FLOPS


class Replayed:
    """`function` must keep its other tensors, such as weights and gradients, at fixed addresses."""

    def __init__(self, function: Callable[[MicroBatch, Tensor], Tensor]) -> None:
        self._function = lambda scale, *fields: function(MicroBatch(*fields), scale)
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._calls: Counter[object] = Counter()
        self._graphs: dict[object, tuple[torch.cuda.CUDAGraph, list[Tensor | None], Tensor]] = {}

    def __call__(self, micro_batch: MicroBatch, scale: Tensor) -> Tensor:
        inputs: list[Any] = [scale, *micro_batch]
        shapes = tuple(None if tensor is None else tensor.shape for tensor in inputs)
        self._calls[shapes] += 1
        if self._calls[shapes] <= CALLS_BEFORE_CAPTURE:
            return self._warm_up(inputs)
        if shapes not in self._graphs:
            graph = torch.cuda.CUDAGraph()
            slots = [None if tensor is None else tensor.clone() for tensor in inputs]
            with torch.cuda.graph(graph, self._pool, self._stream):
                self._graphs[shapes] = graph, slots, self._function(*slots)
        graph, slots, output = self._graphs[shapes]
        for slot, tensor in zip(slots, inputs, strict=True):
            if slot is not None and tensor is not None:
                slot.copy_(tensor)
        graph.replay()
        return output.clone()

    def _warm_up(self, inputs: list[Any]) -> Tensor:
        # Graphs keep their pool to themselves, so beside them this call would need the memory a second time.
        if self._graphs:
            torch.cuda.synchronize()
            self._graphs.clear()
            torch.cuda.empty_cache()
        self._pool = torch.cuda.graph_pool_handle()  # One whose graphs are gone can't be used again.
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return self._function(*inputs)
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)
