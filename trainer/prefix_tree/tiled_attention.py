"""Portable attention over a tree, in memory that grows linearly with the tree.

No mask over the whole tree is ever built. A long branch is ordinary causal attention along its
path. The other nodes go in tiles, which see only their own ancestors. All but STORED_TILES of the tiles
are computed again in the backward pass instead of being stored.
"""

from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch
from torch import Tensor

from rollout.model.devices import to_device
from rollout.model.models import Layer, attention
from trainer.prefix_tree.packing import Tree
from trainer.prefix_tree.recompute import recomputed

TILE = 512 if torch.cuda.is_available() else 96  # queries: more waste masked work, fewer add launches
STORED_TILES = 0 if torch.cuda.is_available() else 8  # each holds a copy of its ancestors' keys and values
SHORTEST_CHAIN = 128


@dataclass
class _Block:
    """The nodes `start:stop`. `path` is set if they are the end of one long branch, which needs no mask."""

    start: int
    stop: int
    path: Tensor | None = None


class TiledTreeAttention:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree = tree
        self._positions, self._ends = to_device(tree.positions, device), to_device(tree.ends, device)
        self._keys: dict[tuple[int, int | None], Tensor] = {}
        self._blocks: list[_Block] = []
        for start, path in tree.branches():
            stop = int(path[-1]) + 1
            if stop - start >= max(SHORTEST_CHAIN, len(path) / 2):  # repeating its prefix costs little
                self._blocks.append(_Block(start, stop, to_device(path, device)))
            elif self._blocks and self._blocks[-1].path is None:
                self._blocks[-1].stop = stop
            else:
                self._blocks.append(_Block(start, stop))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = [block.stop - block.start for block in self._blocks]
        outputs, tiles = [], count()
        by_block = zip(self._blocks, query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
        for block, *own in by_block:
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
        keys = self._keys_of(start, start + len(query), layer.window)
        queries = torch.arange(start, start + len(query), device=query.device)[:, None]
        visible = (keys <= queries) & (queries < self._ends[keys])
        if layer.window:
            visible &= self._positions[keys] > self._positions[queries] - layer.window
        return attention(layer, query, key.index_select(0, keys), value.index_select(0, keys), visible)

    def _keys_of(self, start: int, stop: int, window: int | None) -> Tensor:
        """The nodes that some node of a tile can see. The host finds them, once for all layers."""
        if (start, window) not in self._keys:
            # In depth-first order, an ancestor of any node in the tile is in it or above its first node.
            keys, positions = np.flatnonzero(self._tree.ends[:stop] > start), self._tree.positions
            if window:
                keys = keys[positions[keys] > positions[start:stop].min() - window]
            self._keys[start, window] = to_device(keys, self._ends.device)
        return self._keys[start, window]
