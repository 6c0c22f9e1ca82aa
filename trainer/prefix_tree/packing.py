"""Lays a batch out as prefix trees, so that each distinct prefix is computed once.

Sorted sequences are the leaves of a trie in depth-first order. A tree lists the trie's nodes in
that order, so node `k` is `q` or an ancestor of `q` exactly when `k <= q < ends[k]`.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from buffer.messages import Kept, Span, TokenSequence

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Sample:
    """A sequence to train on."""

    sequence: TokenSequence
    advantage: float = 0.0
    start_version: int = 0
    token_advantages: NDArray[np.float32] | None = None  # [sampled tokens], in place of `advantage`

    @property
    def advantages(self) -> NDArray[np.float32]:
        """[sampled tokens]"""
        if self.token_advantages is None:
            return np.full(len(self.sequence.logprobs), self.advantage, np.float32)
        return self.token_advantages

    @property
    def inputs(self) -> NDArray[np.int32]:
        """The tokens that some sampled token depends on."""
        return self.sequence.tokens[: self.sequence.spans[-1].end - 1]


@dataclass(frozen=True)
class Tree:
    """One micro-batch."""

    samples: list[Sample]
    paths: list[Indices]  # each sample's inputs, as nodes
    tokens: Indices  # [nodes]
    positions: Indices  # [nodes]
    ends: Indices  # [nodes], one past the node's last descendant
    predictors: Indices  # [sampled tokens], the node before each, sample by sample
    targets: Indices  # [sampled tokens]

    def branches(self) -> Iterator[tuple[int, Indices]]:
        """For each sample that adds nodes to the tree: the first of them, and its path from the root."""
        start = 0
        for path in self.paths:
            if path[-1] >= start:
                yield start, path
                start = int(path[-1]) + 1

    def kept(self) -> Kept | None:
        """The tokens that each target was drawn from. None if that was the whole vocabulary."""
        parts = [sample.sequence.kept for sample in self.samples if sample.sequence.kept]
        return Kept.joined(parts) if parts else None

    def per_token(self, values: list[float]) -> NDArray[np.float32]:
        """Spread one value for each sample over its sampled tokens."""
        counts = [len(sample.sequence.logprobs) for sample in self.samples]
        return np.repeat(np.asarray(values, np.float32), counts)


Member = tuple[Sample, int]
"""A sample, and the length of the prefix that it shares with the one before."""


def pack_trees(samples: list[Sample], budget: int, *, share: bool = True) -> list[Tree]:
    """Trees of at most `budget` nodes. Without `share`, each sample is a tree of its own."""
    return pack_for_ranks(samples, budget, 1, share=share)[0]


def tree_of(*texts: list[int]) -> Tree:
    """One tree, in which every token of each text but the first counts as sampled."""
    sequences = (
        TokenSequence(np.array(t, np.int32), np.empty(0, np.float32), [Span(1, len(t), 0)]) for t in texts
    )
    return pack_trees(list(map(Sample, sequences)), sum(map(len, texts)))[0]


def pack_for_ranks(samples: list[Sample], budget: int, ranks: int, *, share: bool = True) -> list[list[Tree]]:
    """Like `pack_trees`, with a list of trees for each rank.

    Ranks wait for each other in every pass, so the trees of one pass should be of equal size. The budget is
    lowered as far as it can be without needing another pass, and trees of similar size share a pass.
    """
    ordered = sorted(samples, key=lambda sample: sample.inputs.tobytes())
    shared = [_common_prefix(a.inputs, b.inputs) for a, b in pairwise(ordered)]
    members = list(zip(ordered, [0, *shared], strict=False))
    cuts = _cut(members, budget) if share else [[(sample, 0)] for sample in ordered]
    if ranks == 1:
        return [list(map(_tree, cuts))]
    if share:
        most = -(-len(cuts) // ranks) * ranks
        smallest = bisect_left(range(budget), True, key=lambda size: len(_cut(members, size)) <= most)
        cuts = _cut(members, smallest)
    per_rank: list[list[Tree]] = [[] for _ in range(ranks)]
    trees = sorted(map(_tree, cuts), key=lambda tree: -len(tree.tokens))
    for first in range(0, len(trees), ranks):
        lightest_first = sorted(per_rank, key=lambda assigned: sum(len(tree.tokens) for tree in assigned))
        for assigned, tree in zip(lightest_first, trees[first : first + ranks], strict=False):
            assigned.append(tree)
    return per_rank


def largest_tree(length: int) -> int:
    """The nodes that a tree may have if its first sample is this long, whatever the budget.

    Without the extra quarter, a prompt that fills the budget would be computed again for each short reply.
    """
    return length + length // 4


def _cut(members: list[Member], budget: int) -> list[list[Member]]:
    """Split sorted samples into trees of at most `budget` nodes, or `largest_tree` if that is more."""
    cuts: list[list[Member]] = []
    size = limit = 0
    for sample, shared in members:
        length = len(sample.inputs)
        if not cuts or size + length - shared > limit:
            cuts.append([])
            size, shared, limit = 0, 0, max(budget, largest_tree(length))
        cuts[-1].append((sample, shared))
        size += length - shared
    return cuts


def _common_prefix(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _tree(members: list[Member]) -> Tree:
    size = sum(len(sample.inputs) - shared for sample, shared in members)
    tokens, positions, ends = np.empty((3, size), np.int64)
    paths, predictors, targets = [], [], []
    path, filled = np.empty(0, np.int64), 0
    for sample, shared in members:
        inputs, sampled = sample.inputs, sample.sequence.sampled()
        new = np.arange(filled, filled := filled + len(inputs) - shared)
        tokens[new], positions[new] = inputs[shared:], np.arange(shared, len(inputs))
        path = np.concatenate([path[:shared], new])
        ends[path] = filled
        paths.append(path)
        predictors.append(path[sampled - 1])
        targets.append(sample.sequence.tokens[sampled])
    samples = [sample for sample, _ in members]
    all_predictors, all_targets = np.concatenate(predictors), np.concatenate(targets, dtype=np.int64)
    return Tree(samples, paths, tokens, positions, ends, all_predictors, all_targets)
