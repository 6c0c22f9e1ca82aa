"""What torchrun tells a process. This loads no torch, so a config can be checked first."""

import os


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))
