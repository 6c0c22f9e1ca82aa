"""Chooses which of a version's values an engine must read back. docs/freshness.md says what a sample can miss.

An engine reads a linear layer one column at a time, so a matrix's sample keeps to a few columns. The columns are
divided into equal bands, and one is taken from each, so that every tensor-parallel rank has some. With 1,024
columns, that is one from 0 to 127, one from 128 to 255, and so on.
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
# At most this many of a matrix's changes are looked through, to find one in each band.
CANDIDATES = 256
# How many rows are read in each chosen column, if it is known which values changed, and if it is not.
ROWS_AIMED = 16
ROWS_BLIND = 256
ADAPTER_VALUES = 4096


def aim(shape: Sequence[int], changed: Positions, random: Generator) -> Positions:
    """Pick some of the `changed` positions, since only those can show that an engine missed the update.

    Each matrix gives one from every band of columns, and from every band of rows, that has a change.
    """
    count, height, width = _matrices(shape)
    if width <= BANDS:
        # So narrow a tensor is read back whole anyway.
        return changed[:0]
    aimed = []
    for within in np.split(changed, changed.searchsorted(np.arange(1, count) * height * width)):
        candidates = random.permutation(within[_spread(len(within), CANDIDATES, random)])
        rows, columns = np.divmod(candidates % (height * width), width)
        by_column = _one_in_each_band(np.arange(len(candidates)), columns * BANDS // width)
        # The last candidate of a band wins. Those chosen for their columns are put last, so that they also serve for
        # their bands of rows, and fewer columns have to be read.
        order = np.concatenate([np.arange(len(candidates)), by_column])
        aimed += [candidates[by_column], candidates[_one_in_each_band(order, rows[order] * BANDS // height)]]
    return _distinct(np.concatenate(aimed))


def choose(shape: Sequence[int], aimed: Positions | None, random: Generator) -> Positions:
    """The positions to read back: all of a vector, and a grid of rows and columns in each matrix.

    `aimed` is the result of `aim`, or None if it is not known which values changed.
    """
    count, height, width = _matrices(shape)
    if width <= BANDS:
        return np.arange(prod(shape))
    chosen = []
    for start in range(0, count * height * width, height * width):
        columns = _spread(width, BANDS, random)
        if aimed is None:
            # One whole column is read, so that every row is checked, such as each token's embedding.
            chosen.append(start + np.arange(height) * width + random.choice(columns))
        else:
            chosen.append(own := aimed[slice(*aimed.searchsorted([start, start + height * width]))])
            # The aimed positions' columns have to be read anyway, so the grid uses them.
            columns[own % width * BANDS // width] = own % width
        rows = _spread(height, ROWS_BLIND if aimed is None else ROWS_AIMED, random)
        chosen.append((start + rows[:, None] * width + columns).ravel())
    return _distinct(np.concatenate(chosen))


def sample_in(folder: Path | str, *, whole: bool = True) -> list[Named]:
    """The sample to read back for the version in `folder`.

    A patch comes with the trainer's sample, which covers the weights that train. For a `whole` version, a sample of
    every other tensor is drawn from the folder's files.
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
