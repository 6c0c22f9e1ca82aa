"""Which prompt a ticket stands for. It follows from the seed alone, so a resume sees the same order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def mixed(ticket: int, weights: Sequence[int], seed: int) -> tuple[int, int]:
    """The source that fills a ticket, and how many earlier tickets it has filled.

    The first source takes its share of the tickets, evenly spaced. The second takes its share of those that are
    left, and so on. So any `sum(weights)` tickets in a row hold exactly each source's weight: for [3, 1], the
    order is 1 0 0 0 1 0 0 0, shifted by the seed.
    """
    total = sum(weights)
    for source, weight in enumerate(weights):
        taken, remainder = divmod(ticket * weight + seed % total, total)
        # The ticket is this source's if `taken` would be higher for the next ticket.
        if remainder + weight >= total:
            return source, taken
        ticket, total = ticket - taken, total - weight
    raise ValueError("Some weight must be above 0")


def shuffled(size: int, seed: int, source: int, epoch: int) -> NDArray[Any]:
    """The order of a source's rows in one of its epochs."""
    # RandomState gives the same numbers in every release of NumPy. The first source's seed leaves its index out,
    # so that its order is the same whether or not there are other sources.
    return np.random.RandomState([seed, epoch, source] if source else [seed, epoch]).permutation(size)
