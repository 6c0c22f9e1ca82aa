"""Attention over a whole tree, usually in one call of variable-length flash attention.

Each branch is one sequence of the call. Its queries are its own nodes, and its keys are its path from
the root. Flash attention aligns a causal mask with the last key, so each node sees just its ancestors:

    tree   0 - 1 - 2 - 3        queries   [0 1 2 3]  [4 5]
                \\ 4 - 5         keys      [0 1 2 3]  [0 1 4 5]

Many short branches on a long prefix repeat its keys often: 16 replies to a 24,000-token prompt gather 400,000. Such a
tree takes several calls, whose keys are gathered again in the backward pass instead of being stored.
"""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rollout.model.devices import random_tensors, self_check, to_device
from rollout.model.models import Layer, plain_attention
from trainer.prefix_tree.packing import Indices, Tree, tree_of
from trainer.prefix_tree.recompute import recomputed

# Gathered keys, for each node of the tree: the most that are stored, and the most in one call of a tree with more.
STORED_KEYS, SPLIT_KEYS = 8, 2

# The kernel always lets query heads share a key head. From torch 2.12 on, one has to say so.
_SHARING: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


@dataclass(frozen=True)
class _Sequences:
    """Consecutive branches, which one call attends for."""

    queries: int
    keys: Tensor  # [keys], the nodes of every path, end to end
    query_starts: Tensor  # [sequences + 1]
    key_starts: Tensor  # [sequences + 1]
    most_queries: int
    most_keys: int


class FusedTreeAttention:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self._by_window: dict[int | None, list[_Sequences]] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window not in self._by_window:
            self._by_window[layer.window] = list(map(self._lay_out, self._calls(layer.window)))
        calls = self._by_window[layer.window]
        # A prefix's gradient is a sum over its branches, which 16 bits would round at every term.
        key, value = key.float(), value.float()
        if len(calls) == 1:
            return _attend(layer, calls[0], query, key, value)
        parts = zip(calls, query.split([call.queries for call in calls]), strict=True)
        return torch.cat([recomputed(_attend, layer, call, part, key, value) for call, part in parts])

    def _calls(self, window: int | None) -> list[list[tuple[int, Indices]]]:
        """For each branch of each call: how many nodes of its own it has, and the nodes that those can see."""
        branches = [(int(path[-1]) + 1 - start, path) for start, path in self._tree.branches()]
        branches = [(own, path[-(own + window - 1) :] if window else path) for own, path in branches]
        nodes = len(self._tree.tokens)
        if sum(len(seen) for _, seen in branches) <= STORED_KEYS * nodes:
            return [branches]
        calls: list[list[tuple[int, Indices]]] = []
        room = 0
        for own, seen in branches:
            if len(seen) > room:
                calls.append([])
                room = SPLIT_KEYS * nodes
            calls[-1].append((own, seen))
            room -= len(seen)
        return calls

    def _lay_out(self, branches: list[tuple[int, Indices]]) -> _Sequences:
        queries, keys = [own for own, _ in branches], [len(seen) for _, seen in branches]
        return _Sequences(
            sum(queries),
            to_device(np.concatenate([seen for _, seen in branches]), self._device),
            to_device(np.cumsum([0, *queries], dtype=np.int32), self._device),
            to_device(np.cumsum([0, *keys], dtype=np.int32), self._device),
            max(*queries, 2),  # at 1 the kernel takes a short cut that is meant for inference
            max(*keys, 2),
        )


def _attend(layer: Layer, sequences: _Sequences, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = (t.index_select(0, sequences.keys).to(query.dtype) for t in (key, value))
    output = varlen_attn(
        query.contiguous(),
        key,
        value,
        sequences.query_starts,
        sequences.key_starts,
        sequences.most_queries,
        sequences.most_keys,
        scale=layer.scale,
        window_size=(layer.window - 1 if layer.window else -1, 0),
        **_SHARING,
    )
    assert isinstance(output, Tensor)
    return output


def why_not_fused(layer: Layer, query: Tensor) -> str | None:
    """Why flash attention cannot compute this layer, or None if it can."""
    if layer.softcap:
        return "flash attention cannot cap this model's scores"
    if layer.sinks is not None:
        return "flash attention has no sinks"
    if query.is_cuda and query.dtype == torch.float32:
        return "flash attention needs trainer.compute_dtype = bfloat16, on a card that has it"
    return None


@torch.enable_grad()
def check_fused(layer: Layer, query: Tensor, key: Tensor) -> str | None:
    """The self-check for one kind of layer: outputs and gradients on a tree with long and short branches."""
    stem = list(range(1, 141))
    tree = tree_of(stem, [*stem[:90], *range(200, 270)], [*stem[:90], 200, 7, 7], [*stem[:3], 9, 9], [8] * 20)
    queries, keys = (len(tree.tokens), *query.shape[1:]), (len(tree.tokens), *key.shape[1:])
    *inputs, upstream = random_tensors(query, queries, keys, keys, queries)

    def with_gradients(attend: Any, dtype: torch.dtype) -> list[Tensor]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = attend(layer, *leaves)
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(dtype))]

    def by_branch(layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        branches = tree.branches()
        return torch.cat([plain_attention(layer, q[at : p[-1] + 1], k[p], v[p]) for at, p in branches])

    return self_check(
        "The trainer's fused attention",
        query,
        lambda: with_gradients(FusedTreeAttention(tree, query.device).attend, query.dtype),
        lambda: with_gradients(by_branch, torch.float32),
    )
