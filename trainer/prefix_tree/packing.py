"""Lays a batch out as prefix trees, so that each distinct prefix is computed once.

The samples are sorted, which puts those with a common prefix side by side. Each then adds to the tree only the
tokens that it does not share with the sample before. The contexts "a b c", "a b d e" and "a f" become:

    node         0  1  2  3  4  5
    tokens       a  b  c  d  e  f
    positions    0  1  2  2  3  1
    ends         6  5  3  5  5  6

A node's descendants come right after it, up to its end. So node q may attend to node k exactly if `k <= q < ends[k]`.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from buffer.messages import Kept, Span, TokenSequence
from trainer.sample import Arrays, Sample

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """The samples of one forward and backward pass. Their sampled tokens are listed sample by sample."""

    samples: list[Sample]
    # For each sample, the nodes that hold its context.
    paths: list[Indices]
    # These three are [nodes]. A node's end is one past its last descendant.
    tokens: Indices
    positions: Indices
    ends: Indices
    # These two are [sampled tokens]: the node before each sampled token, and the token's id.
    predictors: Indices
    targets: Indices

    def branches(self) -> Iterator[tuple[int, Indices]]:
        """For each sample that adds nodes to the tree: the first of those nodes, and its path from the root."""
        start = 0
        for path in self.paths:
            if path[-1] >= start:
                yield start, path
                start = int(path[-1]) + 1

    def images(self) -> dict[int, str]:
        """The name of each image, by its first node. Its other nodes follow that one."""
        pairs = zip(self.samples, self.paths, strict=True)
        return {int(path[span.start]): span.name for sample, path in pairs for span in sample.sequence.images}

    def kept(self) -> Kept | None:
        """The tokens that each target was drawn from. None if that was the whole vocabulary."""
        parts = [sample.sequence.kept for sample in self.samples if sample.sequence.kept]
        return Kept.joined(parts) if parts else None

    def model_inputs(self) -> Arrays:
        """The samples' inputs to the model by name, each [nodes, ...]."""
        inputs = {}
        for name in self.samples[0].model_inputs:
            arrays = [sample.model_inputs[name] for sample in self.samples]
            inputs[name] = np.empty((len(self.tokens), *arrays[0].shape[1:]), arrays[0].dtype)
            for path, array in zip(self.paths, arrays, strict=True):
                inputs[name][path] = array[: len(path)]
        return inputs

    def loss_arrays(self) -> Arrays:
        """All of the samples' named arrays, each [sampled tokens, ...]."""
        tables = [sample.arrays | sample.model_inputs for sample in self.samples]
        return {name: self.at_sampled([table[name] for table in tables]) for name in tables[0]}

    def at_sampled(self, arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """From one array of [tokens, ...] for each sample, to a single one of [sampled tokens, ...]."""
        pairs = zip(self.samples, arrays, strict=True)
        return np.concatenate(
            [array[s.start : s.end] for sample, array in pairs for s in sample.sequence.spans]
        )

    def per_token(self, values: Sequence[float]) -> NDArray[np.float32]:
        """From one value for each sample, to [sampled tokens]."""
        counts = [len(sample.sequence.logprobs) for sample in self.samples]
        return np.repeat(np.asarray(values, np.float32), counts)


class PassLimits(NamedTuple):
    """What the learners can take in one pass."""

    # The most nodes in a tree.
    budget: int
    ranks: int = 1
    # If this is False, each sample gets a tree of its own.
    share_prefixes: bool = True


class RankBatch(Struct, frozen=True):
    """One rank's share of a batch."""

    trees: list[Tree]
    # FSDP needs every rank to run as many passes as the rank with the most trees.
    dummy_passes: int = 0
    # The budget that the trees were cut for, or 0 if that is not known.
    budget: int = 0
    # The files of the trees' images, by name.
    images: dict[str, bytes] = {}

    def with_images(self, files: Mapping[str, bytes]) -> "RankBatch":
        return replace(
            self, images={name: files[name] for tree in self.trees for name in tree.images().values()}
        )


class _Member(NamedTuple):
    sample: Sample
    # How many tokens of its context it shares with the sample before it.
    shared: int


def pack_for_ranks(samples: list[Sample], limits: PassLimits) -> list[RankBatch]:
    """Cut the samples into trees, and deal those out to the ranks.

    Ranks wait for each other in every pass, so the trees of one pass should be of equal size. The budget is therefore
    lowered as far as it can be without needing another pass, and trees of similar size share a pass.
    """
    budget, ranks, share_prefixes = limits
    _fill_in(samples, [sample.arrays for sample in samples])
    _fill_in(samples, [sample.model_inputs for sample in samples])
    members = _in_order(samples)
    cuts = _cut(members, budget) if share_prefixes else [[_Member(sample, 0)] for sample, _ in members]
    if ranks == 1:
        return [RankBatch(list(map(_tree, cuts)), 0, budget)]

    passes = -(-len(cuts) // ranks)
    if share_prefixes:
        smallest = bisect_left(
            range(budget), True, key=lambda size: len(_cut(members, size)) <= passes * ranks
        )
        cuts = _cut(members, smallest)
    per_rank: list[list[Tree]] = [[] for _ in range(ranks)]
    trees = sorted(map(_tree, cuts), key=lambda tree: -len(tree.tokens))
    for first in range(0, len(trees), ranks):
        lightest_first = sorted(per_rank, key=lambda assigned: sum(len(tree.tokens) for tree in assigned))
        for assigned, tree in zip(lightest_first, trees[first : first + ranks], strict=False):
            assigned.append(tree)
    most = max(map(len, per_rank))
    return [RankBatch(assigned, most - len(assigned), budget) for assigned in per_rank]


def pack_trees(samples: list[Sample], budget: int) -> list[Tree]:
    """The trees for a single rank."""
    return pack_for_ranks(samples, PassLimits(budget))[0].trees


def tree_of(*texts: list[int]) -> Tree:
    """One tree, in which every token of each text but the first counts as sampled."""
    sequences = (
        TokenSequence(np.array(t, np.int32), np.empty(0, np.float32), [Span(1, len(t), 0)]) for t in texts
    )
    return pack_trees(list(map(Sample.of, sequences)), sum(map(len, texts)))[0]


def largest_tree(length: int) -> int:
    """How many nodes a tree may have if its first sample is this long, however small the budget is.

    Without the extra quarter, a prompt that fills the budget would be computed again for each short reply.
    """
    return length + length // 4


def _fill_in(samples: list[Sample], tables: list[Arrays]) -> None:
    """Where a sample's table lacks an array that another has, add zeros. Every pass then has the same names."""
    examples = {name: array for table in tables for name, array in table.items()}
    for sample, table in zip(samples, tables, strict=True):
        for name in examples.keys() - table.keys():
            like = examples[name]
            table[name] = np.zeros((len(sample.sequence.tokens), *like.shape[1:]), like.dtype)


def _in_order(samples: list[Sample]) -> list[_Member]:
    """Sort the samples by what the model reads, and find how much each shares with the one before.

    Two samples share a token only if their model inputs and their images are equal there too. So they are compared as
    rows of bytes, in which each token's id is followed by its inputs, and by the number of any image that it is in.
    """
    names = sorted({span.name for sample in samples for span in sample.sequence.images})
    numbers = {name: number for number, name in enumerate(names, 1)}
    keys = []
    for sample in samples:
        length, inputs = len(sample.context), sample.model_inputs
        columns = [sample.context, *(inputs[name][:length] for name in sorted(inputs))]
        if numbers:
            columns.append(np.zeros(length, np.int32))
            for span in sample.sequence.images:
                columns[-1][span.start : span.end] = numbers[span.name]
        as_bytes = [np.ascontiguousarray(column).reshape(length, -1).view(np.uint8) for column in columns]
        keys.append(np.hstack(as_bytes) if as_bytes[1:] else as_bytes[0])
    order = sorted(range(len(samples)), key=lambda index: keys[index].tobytes())
    shared = [0, *(_common_rows(keys[before], keys[after]) for before, after in pairwise(order))]
    return [_Member(samples[index], count) for index, count in zip(order, shared, strict=False)]


def _common_rows(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> int:
    length, width = min(len(first), len(second)), first.shape[1]
    differs = (first[:length] != second[:length]).ravel()
    at = int(differs.argmax())
    return at // width if differs[at] else length


def _cut(members: list[_Member], budget: int) -> list[list[_Member]]:
    """Split sorted samples into trees of at most `budget` nodes, or of `largest_tree` nodes if that is more."""
    cuts: list[list[_Member]] = []
    size = limit = 0
    for sample, shared in members:
        length = len(sample.context)
        if not cuts or size + length - shared > limit:
            cuts.append([])
            size, shared, limit = 0, 0, max(budget, largest_tree(length))
        cuts[-1].append(_Member(sample, shared))
        size += length - shared
    return cuts


def _tree(members: list[_Member]) -> Tree:
    size = sum(len(sample.context) - shared for sample, shared in members)
    tokens, positions, ends = np.empty((3, size), np.int64)
    paths, predictors, targets = [], [], []
    path, filled = np.empty(0, np.int64), 0
    for sample, shared in members:
        context, sampled = sample.context, sample.sequence.sampled()
        new = np.arange(filled, filled + len(context) - shared)
        filled += len(new)
        tokens[new], positions[new] = context[shared:], np.arange(shared, len(context))
        path = np.concatenate([path[:shared], new])
        ends[path] = filled
        paths.append(path)
        predictors.append(path[sampled - 1])
        targets.append(sample.sequence.tokens[sampled])
    samples = [sample for sample, _ in members]
    all_predictors, all_targets = np.concatenate(predictors), np.concatenate(targets, dtype=np.int64)
    return Tree(samples, paths, tokens, positions, ends, all_predictors, all_targets)
