"""How a model is spread over the ranks. This layout, the default, gives each a whole copy."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from llama_small.model.llama import Llama
from llama_small.parallel.shards import Shards
from llama_small.parallel.world import World


class Layout:
    def __init__(self, world: World) -> None:
        self.world = world
        self.shards = Shards(ranks=world.size)
        # Ranks that see different sequences. Their gradients are averaged.
        self.data_rank = world.rank
        self.data_size = world.size
        self.data_group: Any = None
        # Adding a few rows into a table's gradient is quick, and on a CPU also deterministic.
        self.sparse_gradients = world.device.type == "cpu"

    def place(self, model: Llama) -> None:
        """Move a whole model from the CPU to where this rank trains it."""
        model.to(self.world.device)

    def wrap(self, objective: nn.Module, is_plain: bool) -> nn.Module:
        """A module whose backward pass also averages the gradients."""
        if self.data_size == 1:
            return objective
        return DistributedDataParallel(
            objective,
            process_group=self.data_group,
            gradient_as_bucket_view=True,
            find_unused_parameters=not is_plain,
        )

    def accumulating(self, wrapped: nn.Module) -> AbstractContextManager[Any]:
        """The context for each micro-batch of a step but the last."""
        return wrapped.no_sync() if isinstance(wrapped, DistributedDataParallel) else nullcontext()

    def head_work(self, hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens that this rank scores, and the head's whole rows."""
        return hidden, head, targets

    def local(self, tensor: Tensor) -> Tensor:
        """A weight or gradient as a plain tensor over the same memory."""
        return tensor.detach()
