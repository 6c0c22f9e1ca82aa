"""Lays a batch out as prefix trees, so that each distinct prefix is computed once.

Sorted sequences are the leaves of a trie in depth-first order. A tree lists the trie's nodes in
that order, so node `k` is `q` or an ancestor of `q` exactly when `k <= q < ends[k]`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from buffer.messages import TokenSequence

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Sample:
    """A sequence to train on."""

    sequence: TokenSequence
    advantage: float = 0.0
    start_version: int = 0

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

    def per_token(self, values: list[float]) -> NDArray[np.float32]:
        """Spread one value for each sample over its sampled tokens."""
        counts = [len(sample.sequence.logprobs) for sample in self.samples]
        return np.repeat(np.asarray(values, np.float32), counts)


def pack(samples: list[Sample], budget: int, *, share: bool = True) -> list[Tree]:
    """Trees of at most `budget` nodes. Without `share`, each sample is a tree of its own.

    A sample that nearly fills the budget by itself may be joined by others that add a quarter to it,
    or else a long prompt would be computed again for each short reply.
    """
    trees: list[Tree] = []
    members: list[tuple[Sample, int]] = []
    size = limit = 0
    for sample in sorted(samples, key=lambda sample: sample.inputs.tobytes()):
        length = len(sample.inputs)
        shared = _common_prefix(members[-1][0].inputs, sample.inputs) if members else 0
        if members and (not share or size + length - shared > limit):
            trees.append(_tree(members, size))
            members, size, shared = [], 0, 0
        if not members:
            limit = max(budget, length + length // 4)
        members.append((sample, shared))
        size += length - shared
    return [*trees, _tree(members, size)] if members else trees


def _common_prefix(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _tree(members: list[tuple[Sample, int]], size: int) -> Tree:
    """`members` pairs each sample with the length of the prefix it shares with the one before."""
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
    return Tree(
        samples,
        paths,
        tokens,
        positions,
        ends,
        np.concatenate(predictors),
        np.concatenate(targets, dtype=np.int64),
    )
