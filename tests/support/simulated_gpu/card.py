"""The simulated cards, as these variables describe them. They are read at each use, so a test can change them.

SIMULATED_GPU_GB          the size of each card, in GiB (79.2, as an H100 has)
SIMULATED_GPU_COUNT       how many cards the machine has (1)
SIMULATED_GPU_CAPABILITY  their compute capability (9.0; a T4 has 7.5, and no bfloat16)
SIMULATED_GPU_TAKEN_GB    what other programs hold on each card, such as "0,40" (nothing)
CUDA_VISIBLE_DEVICES      which of the cards this process sees, as with real ones
"""

import os
from itertools import takewhile

GB = 2**30


def visible():
    """The machine's numbers for the cards that this process sees. As in CUDA, a wrong number ends the list."""
    present = [str(number) for number in range(int(os.environ.get("SIMULATED_GPU_COUNT", 1)))]
    named = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).split(",")
    return [int(number) for number in takewhile(present.__contains__, named)]


def total_bytes():
    return int(float(os.environ.get("SIMULATED_GPU_GB", 79.2)) * GB)


def taken_bytes(index):
    """What other programs hold on the card that this process calls `index`."""
    taken = dict(enumerate(os.environ.get("SIMULATED_GPU_TAKEN_GB", "0").split(",")))
    return int(float(taken.get(visible()[index], 0)) * GB)


def capability():
    major, minor = os.environ.get("SIMULATED_GPU_CAPABILITY", "9.0").split(".")
    return int(major), int(minor)


def has_bfloat16():
    return capability() >= (8, 0)
