"""Which of a version's values an engine must read back. docs/freshness.md says what a sample can miss.

A linear layer is read one column at a time, so a matrix's sample keeps to few columns. They are spread over
equal bands, so that each tensor-parallel rank has some of them.
"""

from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from safetensors import safe_open

from rollout.model.weights.files import is_adapter, weight_files
from rollout.model.weights.patches import Named, Sparse, patch_files, read_patch

Positions = NDArray[np.int64]

BANDS = 8
CANDIDATES = 256  # of a matrix's changes, among which one is looked for in each band
ROWS_AIMED = 16  # read in each chosen column, when it is known what changed
ROWS_BLIND = 256  # and when it is not
ADAPTER_VALUES = 4096


def aim(shape: Sequence[int], changed: Positions, random: Generator) -> Positions:
    """Some of the `changed` positions: for each matrix, one in every band of columns and of rows that has any."""
    count, height, width = _matrices(shape)
    if width <= BANDS:
        return changed[:0]  # such a tensor is read whole
    aimed = []
    for within in np.split(changed, changed.searchsorted(np.arange(1, count) * height * width)):
        candidates = random.permutation(within[_spread(len(within), CANDIDATES, random)])
        rows, columns = np.divmod(candidates % (height * width), width)
        by_column = _one_in_each_band(np.arange(len(candidates)), columns * BANDS // width)
        # Those chosen for their columns come last, so that they also stand for their rows' bands.
        order = np.concatenate([np.arange(len(candidates)), by_column])
        aimed += [candidates[by_column], candidates[_one_in_each_band(order, rows[order] * BANDS // height)]]
    return _distinct(np.concatenate(aimed))


def choose(shape: Sequence[int], aimed: Positions | None, random: Generator) -> Positions:
    """All of a vector, and a grid in each matrix. `aimed` is None if nobody knows what changed."""
    count, height, width = _matrices(shape)
    if width <= BANDS:
        return np.arange(prod(shape))
    chosen = []
    for start in range(0, count * height * width, height * width):
        columns = _spread(width, BANDS, random)
        if aimed is None:  # one whole column passes through every row, such as each token's embedding
            chosen.append(start + np.arange(height) * width + random.choice(columns))
        else:
            chosen.append(own := aimed[slice(*aimed.searchsorted([start, start + height * width]))])
            columns[own % width * BANDS // width] = own % width  # these are read anyway
        rows = _spread(height, ROWS_BLIND if aimed is None else ROWS_AIMED, random)
        chosen.append((start + rows[:, None] * width + columns).ravel())
    return _distinct(np.concatenate(chosen))


def sample_in(folder: Path | str, *, whole: bool = True) -> list[Named]:
    """The trainer's sample, which comes with a patch and covers the weights that train.

    For a `whole` version, every other tensor gets a new one from the folder's files.
    """
    sample = list(read_patch(folder, "sample")) if patch_files(folder) or not whole else []
    return sample + list(_draw(Path(folder), {name for name, _ in sample}) if whole else ())


def _draw(folder: Path, sampled: set[str]) -> Iterator[Named]:
    random, adapter = np.random.default_rng(), is_adapter(folder)
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in sorted(set(file.keys()) - sampled):
                tensor = file.get_tensor(name)
                if tensor.is_floating_point() and tensor.numel():
                    at = _spread(tensor.numel(), ADAPTER_VALUES, random) if adapter else None
                    at = choose(tensor.shape, None, random) if at is None else at
                    yield name, Sparse(at, tensor.flatten()[torch.from_numpy(at)].float().numpy())


def _one_in_each_band(items: Positions, bands: Positions) -> Positions:
    """The last item of each band that has any."""
    last = np.full(BANDS, -1)
    last[bands] = items
    return np.asarray(last[last >= 0])


def _distinct(positions: Positions) -> Positions:
    positions.sort()
    return np.concatenate([positions[:1], positions[1:][positions[1:] > positions[:-1]]])


def _matrices(shape: Sequence[int]) -> tuple[int, int, int]:
    """A tensor as [matrices, rows, columns]. Three dimensions are a stack of experts, and a vector is one column."""
    if len(shape) == 3 and shape[1] > 1:
        return shape[0], shape[1], shape[2]
    return 1, prod(shape[:1]), prod(shape[1:])


def _spread(size: int, count: int, random: Generator) -> Positions:
    """A random index in each of `count` equal parts of range(size), or every index if there are no more."""
    if size <= count:
        return np.arange(size)
    edges = -(-np.arange(count + 1) * size // count)
    return np.asarray(edges[:-1] + (random.random(count) * (edges[1:] - edges[:-1])).astype(np.int64))
