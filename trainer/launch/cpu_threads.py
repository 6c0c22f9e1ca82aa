"""Divides this machine's cores between the trainer and the engines that share them."""

from urllib.parse import urlsplit

import torch

from trainer.settings import Config


def divide_cores(config: Config, workers: int, cores: int) -> tuple[int, int]:
    """Threads for the trainer, and for each of its workers."""
    engines = workers
    # A vLLM server on this machine needs cores too, unless it has a GPU.
    if config.engine.urls or config.engine.devices:
        local = (urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1") for url in config.engine.urls)
        engines = 0 if torch.cuda.is_available() else sum(local) + len(config.engine.devices)
    if not engines:
        return cores, 1
    # In synchronous training the trainer and the engines take turns, so each side may use every core.
    if not config.trainer.fully_async.max_staleness_steps:
        return cores, max(1, cores // engines)
    each = max(1, cores // 2 // engines)
    return max(1, cores - each * engines), each
