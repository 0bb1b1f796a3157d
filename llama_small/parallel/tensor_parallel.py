"""fairscale's model parallelism: neighbouring ranks share each layer and see the same sequences."""

import contextlib
import io

import torch
from fairscale.nn.model_parallel import initialize, layers, mappings
from torch import Tensor, nn

from llama_small.model.llama import EMBEDDING, HEAD, Llama
from llama_small.parallel.layout import Layout
from llama_small.parallel.shards import Shards
from llama_small.parallel.world import World

SPLIT_OUTPUTS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
SPLIT_INPUTS = ("o_proj", "down_proj")


class TensorParallel(Layout):
    def __init__(self, world: World, size: int) -> None:
        super().__init__(world)
        if not initialize.model_parallel_is_initialized():
            with contextlib.redirect_stdout(io.StringIO()):
                initialize.initialize_model_parallel(size)
        self._group = initialize.get_model_parallel_group()
        self.data_group = initialize.get_data_parallel_group()
        self.data_rank = self.data_group.rank()
        self.data_size = self.data_group.size()

    def place(self, model: Llama) -> None:
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        dims = {name: dim for name in shapes if (dim := _split_dim(name)) is not None}
        self.shards = Shards(dims, shapes, self._group, self.world.size)
        for name in dims:
            path = name.removesuffix(".weight")
            part = self.shards.part(name, model.get_parameter(name).detach())
            if name != HEAD:  # The head is never called as a layer: see `head_work`.
                model.set_submodule(path, _parallel_layer(name, *shapes[name]))
            model.get_submodule(path).weight = nn.Parameter(part.clone(memory_format=torch.contiguous_format))
        super().place(model)

    def head_work(self, hidden: Tensor, head: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Each rank scores its share of the tokens, so both gradients are sums over the ranks.
        head = mappings.copy_to_model_parallel_region(mappings.gather_from_model_parallel_region(head))
        hidden = mappings.copy_to_model_parallel_region(hidden)
        size = self._group.size()
        rank = self._group.rank()
        return hidden.tensor_split(size)[rank], head, targets.tensor_split(size)[rank]


def _split_dim(name: str) -> int | None:
    layer = name.split(".")[-2]
    if layer in SPLIT_OUTPUTS:
        return 0
    return 1 if layer in SPLIT_INPUTS or name in (EMBEDDING, HEAD) else None


def _parallel_layer(name: str, rows: int, columns: int) -> nn.Module:
    """A layer whose weight is about to be replaced, so nothing is drawn for it."""
    common = {"init_method": lambda weight: weight}
    layer: nn.Module
    if name == EMBEDDING:
        layer = layers.ParallelEmbedding(rows, columns, **common)
    elif _split_dim(name) == 0:
        layer = layers.ColumnParallelLinear(columns, rows, bias=False, gather_output=False, **common)
    else:
        layer = layers.RowParallelLinear(columns, rows, bias=False, input_is_parallel=True, **common)
    return layer
