"""The processes of a run, and the few things that they must agree on."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from llama_small.errors import UserError
from llama_small.process import usable_cores

# Tokenizing a large corpus takes hours. A rank that dies ends the others through torchrun, not by this.
PATIENCE = timedelta(days=7)
JOINING_SECONDS = 1800


def launched_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def local_size() -> int:
    """Processes of this run on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a CPU group, so that agreeing never waits for a GPU

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def largest(self, value: int) -> int:
        """The largest of the ranks' values."""
        if self.size == 1:
            return value
        shared = torch.tensor(value)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self.control)
        return int(shared)

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def on_main[T](self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank while the others wait. All get its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None, None]
        if self.is_main:
            try:
                outcome[0] = action()
            except (UserError, OSError) as error:
                outcome[1] = error
        dist.broadcast_object_list(outcome, src=0, group=self.control)
        if outcome[1]:
            raise outcome[1]
        result: T = outcome[0]
        return result

    def main_first[T](self, action: Callable[[], T]) -> T:
        """Run `action` on the first rank, then on the others, which find what it cached."""
        results: list[T] = []
        self.on_main(lambda: results.append(action()))
        result = results[0] if results else action()
        self.largest(0)  # Machines with a cache of their own take as long again.
        return result


@contextmanager
def join_world(device_type: str) -> Iterator[World]:
    """One process opens no port and makes no process group."""
    device = torch.device(device_type)
    size = launched_size()
    if device_type == "cuda":
        if local_size() > torch.cuda.device_count():
            raise UserError(f"{local_size()} processes can't share {torch.cuda.device_count()} GPUs.")
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device)
        return
    # torchrun sets one thread for each of several processes, which would idle most of a large CPU.
    if device_type == "cpu" and os.environ.get("OMP_NUM_THREADS") == "1" and local_size() > 1:
        torch.set_num_threads(max(1, usable_cores() // local_size()))
    store, rank, _ = next(dist.rendezvous("env://"))
    attempt = dist.PrefixStore(f"attempt-{_attempt_number(store, rank, size)}", store)
    try:
        dist.init_process_group(
            "nccl" if device_type == "cuda" else "gloo", store=attempt, rank=rank, world_size=size
        )
        world = World(device, rank, size, control=dist.new_group(backend="gloo", timeout=PATIENCE))
    except RuntimeError as error:
        raise UserError(
            f"the processes can't reach each other ({str(error).splitlines()[0]}). If a machine's name "
            "resolves to its loopback address, set GLOO_SOCKET_IFNAME to its network interface, such as eth0."
        ) from error
    yield world
    world.largest(0)  # No rank leaves while another still needs it.
    dist.destroy_process_group()


def _attempt_number(store: dist.Store, rank: int, size: int) -> int:
    """A number that all living ranks agree on, and that no earlier attempt had.

    torchrun's store outlives a restart and still holds the dead ranks' addresses, and its count of
    restarts can differ between nodes. So each rank draws a ticket, which the first rank answers.
    """
    if rank:
        attempt = int(store.get(f"answer-{store.add('tickets', 1)}"))
        store.add(f"joined-{attempt}", 1)
        return attempt
    attempt = store.add("attempts", 1)
    answered = 0
    deadline = time.monotonic() + JOINING_SECONDS
    while store.add(f"joined-{attempt}", 0) < size - 1:
        if answered < store.add("tickets", 0):
            answered += 1
            store.set(f"answer-{answered}", str(attempt))
        elif time.monotonic() > deadline:
            raise UserError(f"not all {size} processes joined within {JOINING_SECONDS // 60} minutes.")
        else:
            time.sleep(0.01)
    return attempt
