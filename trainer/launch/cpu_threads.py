"""Divides this machine's cores between the trainer and the engines that share them."""

import math
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import torch

from trainer.settings import Config

CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # "QUOTA PERIOD" or "max PERIOD", under cgroups v2


def usable_cores() -> int:
    """A container with a CPU quota still sees all of its host's cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_QUOTA.read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def divide_cores(config: Config, cores: int) -> tuple[int, int]:
    """Threads for the trainer, and for each of its workers."""
    engines = config.generator.workers or 0
    # A vLLM server on this machine needs cores too, unless it has a GPU.
    if config.engine.urls or config.engine.devices:
        local = (urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1") for url in config.engine.urls)
        engines = 0 if torch.cuda.is_available() else sum(local) + len(config.engine.devices)
    if not engines:
        return cores, 1
    if not config.trainer.fully_async.max_staleness_steps:  # the two sides take turns
        return cores, max(1, cores // engines)
    each = max(1, cores // 2 // engines)
    return max(1, cores - each * engines), each
