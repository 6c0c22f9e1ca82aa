"""This process's place among those that torchrun started, and the channels between them."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed.rendezvous import rendezvous

from buffer.errors import ConfigError, SaltstreamError
from rollout.model.devices import best_device
from trainer.distributed.world import world_size

# A rank that is frozen, and not dead, is noticed after this long.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# The other ranks wait this long for a call from rank 0, which logs what it is waiting for.
IDLE_TIMEOUT = timedelta(days=30)
_COMMUNICATION = (__name__, "torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")


class RankLost(SaltstreamError):
    """Another rank has died or is not answering."""


@contextmanager
def noticing_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # Gloo raises a plain RuntimeError, so it is recognised by where it came from.
        _, *modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
        if not isinstance(error, dist.DistError) and set(modules).isdisjoint(_COMMUNICATION):
            raise
        raise RankLost(
            f"Another trainer rank has died or does not answer. Its own output may say why. ({str(error)[:200]})"
        ) from None


class Channel:
    """Messages between ranks, for one thread on each. It uses Gloo, since NCCL cannot serve two threads at once."""

    def __init__(self) -> None:
        self._group: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)

    def send(self, tensor: Tensor, to: int) -> None:
        dist.send(torch.tensor([tensor.nbytes]), to, self._group)
        if tensor.nbytes:
            dist.send(tensor.contiguous().view(-1).view(torch.uint8), to, self._group)

    def receive(self, source: int, timeout: timedelta = COLLECTIVE_TIMEOUT) -> Tensor:
        """Returns the message as a uint8 tensor, [bytes]."""
        size = torch.zeros(1, dtype=torch.long)
        self._group.recv([size], source, 0).wait(timeout)
        data = torch.empty(int(size), dtype=torch.uint8)
        if len(data):
            dist.recv(data, source, self._group)
        return data

    def any(self, flag: bool) -> bool:
        votes = torch.tensor([int(flag)])
        dist.all_reduce(votes, group=self._group)
        return bool(votes)


@dataclass(frozen=True)
class Ranks:
    """This process's device and rank. A process that runs alone has no channels."""

    device: torch.device
    rank: int = 0
    size: int = 1
    # Three threads have a channel each. One trains, one publishes versions, and one writes checkpoints.
    compute: Channel | None = None
    files: Channel | None = None
    checkpoints: Channel | None = None

    def any(self, flag: bool) -> bool:
        return self.compute.any(flag) if self.compute else flag


ALONE_ON_CPU = Ranks(torch.device("cpu"))


def join() -> Ranks:
    """Meet the other ranks, if torchrun started any."""
    if world_size() == 1:
        return Ranks(best_device())
    device = best_device()
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if device.index >= torch.cuda.device_count():
            raise ConfigError(f"This node has {torch.cuda.device_count()} GPUs. Lower --nproc-per-node.")
        torch.cuda.set_device(device)
    with noticing_lost_ranks():
        store, rank, size = next(rendezvous("env://", timeout=COLLECTIVE_TIMEOUT))
        # After a restart, torchrun's store still has the dead ranks' addresses. So each attempt has its own keys.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"attempt{attempt}", store)  # type: ignore[attr-defined]
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
        return Ranks(device, rank, size, Channel(), Channel(), Channel())
