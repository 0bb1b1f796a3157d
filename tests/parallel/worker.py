"""Runs jobs on the ranks that torchrun started, so that many tests share one start-up."""

import dataclasses
import json
import signal
import sys
from contextlib import nullcontext

import torch

from llama_small.commands.running import leave
from llama_small.config.architecture import Architecture
from llama_small.data.batches import IGNORED
from llama_small.parallel.layout import Layout
from llama_small.parallel.shards import Shards
from llama_small.parallel.tensor_parallel import TensorParallel
from llama_small.parallel.world import join_world
from llama_small.run import start
from llama_small.training.signals import StoppedError
from llama_small.training.step import Trainer
from tests.support import make_trainer, random_model, run

SHAPE = Architecture(vocab_size=51, dim=32, layers=1, heads=4, kv_heads=2, hidden_dim=40, seq_len=8)


def forward_and_backward(model, shards):
    hidden = model(torch.arange(16).view(2, 8) * 3)
    hidden.mul(torch.linspace(-1, 1, hidden.numel()).view_as(hidden)).sum().backward()
    gradients = {
        name: shards.whole(name, p.grad) for name, p in model.named_parameters() if p.grad is not None
    }
    return {"hidden": hidden.detach(), **gradients}


def fairscale_layers(world):
    layout, model = TensorParallel(world, world.size), random_model(SHAPE, torch.float64)
    layout.place(model)
    return {type(module).__name__ for module in model.modules()}, forward_and_backward(model, layout.shards)


def uneven_gradients(values, world=None):
    trainer, batches, _ = make_trainer(values, micro_batch_size=2, world=world)
    batch = batches(0)
    batch.targets[:2], batch.targets[5, 3:] = IGNORED, IGNORED
    trainer.accumulate_gradients(batch)
    return {name: trainer.layout.shards.whole(name, part) for name, part in trainer.gradients().items()}


def shared_work(world):
    """Each of three items, with the rank that computed it."""
    return Layout(world).shards.shared_out(lambda items: 10 * items + world.rank, torch.arange(3)).tolist()


def train(world, values, stop_after=None, muon_on_shards=False):
    original_step, original_init = Trainer.train_step, Trainer.__init__

    def train_step(trainer, *args, **kwargs):
        if trainer.step == stop_after and world.rank == world.size - 1:
            signal.raise_signal(signal.SIGTERM)
        return original_step(trainer, *args, **kwargs)

    def init(trainer, *args):
        original_init(trainer, *args)
        if muon_on_shards:
            trainer.optimizers[0] = dataclasses.replace(trainer.optimizers[0], shards=Shards())

    Trainer.train_step, Trainer.__init__ = train_step, init
    try:
        run(values)
    except StoppedError:
        assert stop_after
    finally:
        Trainer.train_step, Trainer.__init__ = original_step, original_init


if __name__ == "__main__":
    with join_world("cpu") as world:
        start.join_world = lambda device: nullcontext(world)
        if world.size == 1:
            torch.distributed.init_process_group("gloo")
        for name, job in json.loads(sys.argv[1]).items():
            result = globals()[job.pop("do", "train")](world=world, **job)
            if result and world.is_main:
                torch.save(result, f"{name}.pt")
    leave(0)
