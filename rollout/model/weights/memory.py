"""Patching the weights in an engine's memory, and reading a sample of them back.

Positions are worked out beforehand, while the engine generates, so that little is left to do in the pause.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from rollout.model.cores import usable_cores
from rollout.model.weights.layout import Layout, as_tensor
from rollout.model.weights.patches import Named, Packed, Sparse, read_shares

# Kernels round the very smallest numbers to zero, so a difference below this does not count.
NEGLIGIBLE = 1e-20
MOST_THREADS = 8

# A weight's name, positions in it, and their new values.
Write = tuple[str, Tensor, Tensor]


def prepare_writes(patches: Iterable[str], layout: Layout) -> list[Write]:
    """Decode the patches in these folders, oldest first. The writes keep that order, so the newest value wins."""

    def decode(packed: Packed) -> list[Write]:
        placed = layout.place([packed.unpack()])
        return [(name, torch.from_numpy(part.positions), as_tensor(part.values)) for name, part in placed]

    # `map` takes in all of its input at once, and a large model's patch has gigabytes. So it gets one file at a time.
    shares = (share for patch in patches for share in read_shares(patch, "changes"))
    with ThreadPoolExecutor(min(usable_cores(), MOST_THREADS)) as threads:
        return [each for share in shares for writes in threads.map(decode, share) for each in writes]


def write(writes: list[Write], weight_named: Callable[[str], Tensor]) -> None:
    for name, positions, values in writes:
        weight = weight_named(name).data
        weight.put_(positions.to(weight.device), values.to(weight))


class Check:
    """The sampled values of one of the engine's weights."""

    def __init__(self, name: str, shape: tuple[int, ...], parts: list[Sparse]) -> None:
        self.name = name
        self.expected = torch.cat([as_tensor(part.values) for part in parts])
        self._shape = shape
        self._positions = np.concatenate([part.positions for part in parts])
        if len(shape) == 2:
            rows, columns = np.divmod(self._positions, shape[1])
            used = np.bincount(columns) > 0
            self._columns = torch.from_numpy(np.flatnonzero(used))
            # Where each sampled value is in the result of `read_through`, which is [used columns, rows].
            self._places = torch.from_numpy((used.cumsum()[columns] - 1) * shape[0] + rows)

    def read_from(self, weight: Tensor) -> Tensor:
        return weight.take(torch.from_numpy(self._positions).to(weight.device))

    def read_through(
        self, layer: Callable[[Tensor], Tensor], dtype: torch.dtype, device: torch.device
    ) -> Tensor:
        """Read a linear layer's weights by running it, which works however the layer stores them.

        Given the one-hot row [0, 1, 0], the layer returns column 1 of its weights, bit for bit.
        """
        one_hot = torch.zeros(len(self._columns), self._shape[1], dtype=dtype)
        one_hot.scatter_(1, self._columns[:, None], 1)
        return layer(one_hot.to(device)).take(self._places.to(device))


class ReadBack:
    """Compares an engine's weights with a `sample` of a checkpoint.

    Each weight in `required`, which by default is every one, must also have been loaded from that checkpoint.
    """

    def __init__(self, sample: list[Named], layout: Layout, required: Iterable[str] | None = None) -> None:
        parts = defaultdict(list)
        for name, part in layout.place(sample):
            parts[name].append(part)
        self._checks = [
            Check(name, shape, parts[name]) for name, shape in layout.shapes.items() if name in parts
        ]
        loaded = layout.targets_of(name for name, _ in sample)
        self._unloaded = [
            name for name in (layout.shapes if required is None else required) if name not in loaded
        ]

    def run(self, read: Callable[[Check], Tensor]) -> list[str]:
        """Returns a line for each wrong weight. A weight in a coarser dtype must equal its sample after rounding."""
        lines = [f"{name} is not a copy of anything in the checkpoint" for name in self._unloaded]
        for check in self._checks:
            found = read(check)
            expected = check.expected.to(found.dtype).float().numpy()
            # Equal infinities count as close, though their difference is NaN.
            same = np.isclose(found.float().cpu().numpy(), expected, rtol=0, atol=NEGLIGIBLE)
            if wrong := len(same) - np.count_nonzero(same):
                lines.append(f"{check.name} differs in {wrong} of {len(same)} sampled values")
        return lines
