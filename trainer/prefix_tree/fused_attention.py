"""Attention over a whole tree in one call of variable-length flash attention.

Each branch is one sequence of the call. Its queries are its own nodes, and its keys are its path from
the root. Flash attention aligns a causal mask with the last key, so each node sees just its ancestors:

    tree   0 - 1 - 2 - 3        queries   [0 1 2 3]  [4 5]
                \\ 4 - 5         keys      [0 1 2 3]  [0 1 4 5]
"""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from rollout.modeling.devices import random_tensors, self_check, to_device
from rollout.modeling.models import Layer, plain_attention
from trainer.prefix_tree.packing import Tree, tree_of
from trainer.prefix_tree.recompute import recomputed

# Many short branches on a long prefix repeat its keys often. Past this many keys for each node, they are
# gathered again in the backward pass instead of being stored for every layer.
STORED_KEYS = 8

# The kernel always lets query heads share a key head. From torch 2.12 on, one has to say so.
_SHARING: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


@dataclass(frozen=True)
class _Sequences:
    keys: Tensor  # [keys], the nodes of every path, end to end
    query_starts: Tensor  # [sequences + 1]
    key_starts: Tensor  # [sequences + 1]
    most_queries: int
    most_keys: int


class FusedTreeAttention:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self._by_window: dict[int | None, _Sequences] = {}

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window not in self._by_window:
            self._by_window[layer.window] = self._lay_out(layer.window)
        sequences = self._by_window[layer.window]
        run = _attend if len(sequences.keys) <= STORED_KEYS * len(query) else partial(recomputed, _attend)
        output: Tensor = run(layer, sequences, query, key, value)
        return output

    def _lay_out(self, window: int | None) -> _Sequences:
        branches = [(int(path[-1]) + 1 - start, path) for start, path in self._tree.branches()]
        paths = [path[-(own + window - 1) :] if window else path for own, path in branches]
        queries, keys = [own for own, _ in branches], [len(path) for path in paths]
        return _Sequences(
            to_device(np.concatenate(paths), self._device),
            to_device(np.cumsum([0, *queries], dtype=np.int32), self._device),
            to_device(np.cumsum([0, *keys], dtype=np.int32), self._device),
            max(*queries, 2),  # at 1 the kernel takes a short cut that is meant for inference
            max(*keys, 2),
        )


def _attend(layer: Layer, sequences: _Sequences, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # A prefix's gradient is a sum over its branches, which 16 bits would round at every term.
    key, value = (t.float().index_select(0, sequences.keys).to(query.dtype) for t in (key, value))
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
        return "flash attention needs trainer.compute_dtype = bfloat16"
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
