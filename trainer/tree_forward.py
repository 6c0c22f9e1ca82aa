"""The logprobs of a tree's sampled tokens, in memory that grows linearly with the tree.

No mask over the whole tree is ever built. A long branch is ordinary causal attention along its
path. The other nodes go in tiles, which see only their own ancestors. All but a fixed number of those
are computed again in the backward pass instead of being stored. Logits exist only where there is
loss, a chunk at a time.
"""

from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollout.models import Layer, attention, head_logits, hidden_states
from trainer.packing import Indices, Tree

TILE = 512 if torch.cuda.is_available() else 96  # larger wastes work on masked pairs, smaller on launches
STORED_TILES = 0 if torch.cuda.is_available() else 8  # each holds a copy of its ancestors' keys and values
SHORTEST_CHAIN = 128
LOGITS_AT_ONCE = 2**26


@dataclass
class _Block:
    """The nodes `start:stop`. If they are the tail of one `path` from the root, they form a chain."""

    start: int
    stop: int
    path: Tensor | None = None


class _TreePlan:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self.positions, self._ends = (
            torch.from_numpy(array).to(device) for array in (tree.positions, tree.ends)
        )
        self._blocks: list[_Block] = []
        done = 0
        for path in tree.paths:
            start, done = done, max(done, int(path[-1]) + 1)
            if done - start >= max(SHORTEST_CHAIN, len(path) / 2):  # repeating its prefix costs little
                self._blocks.append(_Block(start, done, torch.from_numpy(path).to(device)))
            elif self._blocks and self._blocks[-1].path is None:
                self._blocks[-1].stop = done
            elif done > start:
                self._blocks.append(_Block(start, done))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = [block.stop - block.start for block in self._blocks]
        outputs, tiles = [], count()
        for block, *own in zip(
            self._blocks, query.split(sizes), key.split(sizes), value.split(sizes), strict=True
        ):
            path, size = block.path, block.stop - block.start
            if path is None or layer.softcap or len(path) > (layer.window or len(path)):
                for start, tile in zip(range(block.start, block.stop, TILE), own[0].split(TILE), strict=True):
                    run = self._tile if next(tiles) < STORED_TILES else partial(recomputed, self._tile)
                    outputs.append(run(layer, start, tile, key, value))
            else:
                q, k, v = own if len(path) == size else (t.index_select(0, path) for t in (query, key, value))
                outputs.append(attention(layer, q, k, v, None)[len(path) - size :])
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _tile(self, layer: Layer, start: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # In depth-first order, an ancestor of any node in the tile is in it or above its first node.
        queries = torch.arange(start, start + len(query), device=query.device)[:, None]
        keys = (self._ends[: start + len(query)] > start).nonzero()[:, 0]
        if layer.window:
            keys = keys[self.positions[keys] > self.positions[queries].min() - layer.window]
        visible = (keys <= queries) & (queries < self._ends[keys])
        if layer.window:
            visible &= self.positions[keys] > self.positions[queries] - layer.window
        return attention(layer, query, key.index_select(0, keys), value.index_select(0, keys), visible)


def recomputed(function: Any, *args: object, **options: object) -> Any:
    """Call `function` again in the backward pass, instead of storing its activations."""
    if not torch.is_grad_enabled():
        return function(*args, **options)
    return checkpoint(partial(function, **options), *args, use_reentrant=False, preserve_rng_state=False)


def tree_logprobs(model: Any, tree: Tree, temperature: float) -> Tensor:
    """[sampled tokens], for a model loaded with `flat=True`."""

    def on_device(array: Indices) -> Tensor:
        return torch.from_numpy(array).to(model.device)

    def chunk(hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
        logits = head_logits(model, hidden)
        return (logits if temperature == 1 else logits / temperature).log_softmax(-1)[rows, targets]

    plan = _TreePlan(tree, model.device)
    hidden = hidden_states(model, on_device(tree.tokens), plan.positions, plan)
    nodes, rows = np.unique(tree.predictors, return_inverse=True)
    size = max(1, LOGITS_AT_ONCE // model.config.vocab_size)
    parts, order = [], []
    for first, states in zip(range(0, len(nodes), size), hidden[on_device(nodes)].split(size), strict=True):
        order.append(np.flatnonzero((rows >= first) & (rows < first + size)))
        args = (states, on_device(rows[order[-1]] - first), on_device(tree.targets[order[-1]]))
        last = first + size >= len(nodes)  # its logits are needed again at once
        parts.append(chunk(*args) if last else recomputed(chunk, *args))
    return torch.cat(parts)[on_device(np.argsort(np.concatenate(order)))]


def plain_logprobs(model: Any, tree: Tree, temperature: float) -> Tensor:
    """The same for a tree of one sample, through any causal model's own forward pass."""
    tokens, rows, targets = (
        torch.from_numpy(a).to(model.device) for a in (tree.tokens, tree.predictors, tree.targets)
    )
    logits: Tensor = model(input_ids=tokens[None], use_cache=False).logits[0, rows].float()
    return (logits / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]
