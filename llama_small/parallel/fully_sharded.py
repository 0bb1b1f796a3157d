"""FSDP2: each rank keeps some rows of every weight, and gathers one block at a time."""

from typing import cast

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from llama_small.model.llama import Llama
from llama_small.parallel.layout import Layout
from llama_small.parallel.shards import Shards
from llama_small.parallel.world import World


class FullySharded(Layout):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self.sparse_gradients = False
        self._mesh = init_device_mesh(world.device.type, (world.size,))

    def place(self, model: Llama) -> None:
        shapes = {name: weight.shape for name, weight in model.named_parameters()}
        self.shards = Shards(dict.fromkeys(shapes, 0), shapes, dist.group.WORLD, self.world.size)
        for block in model.layers:
            fully_shard(block, mesh=self._mesh)

    def wrap(self, objective: nn.Module, is_plain: bool) -> nn.Module:
        # Resharding at once keeps the parameters the shards, also after validation's lone forward pass.
        fully_shard(objective, mesh=self._mesh, reshard_after_forward=True)
        return objective

    def local(self, tensor: Tensor) -> Tensor:
        return cast(DTensor, tensor.detach()).to_local()
