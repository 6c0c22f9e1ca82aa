"""What GPUs this machine has. All that is planned from this is a pure function of it."""

import os
from dataclasses import dataclass

import torch

MOSTLY_FREE = 0.9  # of a GPU's memory. The driver and a desktop always hold a little


@dataclass(frozen=True)
class Gpus:
    """The visible GPUs, described by the first. The trainer's ranks use them from 0 upwards."""

    count: int
    name: str
    free: int
    total: int
    has_bfloat16: bool
    local_ranks: int = 1
    # The GPUs that other programs use, or that are much smaller than the first.
    taken: frozenset[int] = frozenset()


def find_gpus() -> Gpus | None:
    if not torch.cuda.is_available():
        return None
    free, total = torch.cuda.mem_get_info()
    count, local_ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return Gpus(
        count=count,
        name=torch.cuda.get_device_name(),
        free=free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated(),
        total=total,
        has_bfloat16=torch.cuda.is_bf16_supported(including_emulation=False),
        local_ranks=local_ranks,
        taken=frozenset(gpu for gpu in range(local_ranks, count) if _free_on(gpu) < MOSTLY_FREE * total),
    )


def _free_on(gpu: int) -> int:
    """This asks the driver. `mem_get_info` would make this process take half a gigabyte of that GPU."""
    return int(torch.cuda.get_device_properties(gpu).total_memory - torch.cuda.device_memory_used(gpu))
