"""The embedded engine's portable attention: one masked call for each tile of neighbouring requests."""

import numpy as np
import torch
from torch import Tensor

from rollout.engines.embedded.kv_store import KVStore
from rollout.engines.embedded.scheduler import Work
from rollout.modeling.devices import to_device
from rollout.modeling.models import Layer, attention

TILE_QUERIES = 64
SMALL_TILE_KEYS = 384


class _Tile:
    """Neighbouring requests that attend together, so that their shared prefix is read once."""

    def __init__(self, work: list[Work], device: torch.device) -> None:
        paths = [np.array(item.job.slots) for item in work]
        slots, columns = np.unique(np.concatenate(paths), return_inverse=True)
        self.size = sum(item.count for item in work)
        visible = np.zeros((self.size, len(slots)), bool)
        key_at, query_at = np.empty(len(slots), np.int64), np.empty(self.size, np.int64)
        row = 0
        for item, own in zip(work, np.split(columns, np.cumsum([len(p) for p in paths])), strict=False):
            rows = slice(row, row := row + item.count)
            key_at[own] = np.arange(len(own))
            query_at[rows] = np.arange(len(own) - item.count, len(own))
            visible[rows, own] = np.tri(item.count, len(own), len(own) - item.count, dtype=bool)
        self.slots, self._key_at, self._query_at, self._visible = (
            to_device(array, device) for array in (slots, key_at, query_at, visible)
        )

    def visible(self, window: int | None) -> Tensor:
        """The mask, [queries, slots]."""
        if window is None:
            return self._visible
        return self._visible & (self._key_at > self._query_at[:, None] - window)


def _tiles(work: list[Work]) -> list[list[Work]]:
    """Join a request to the tile before it if it shares half its context, or the tile is small."""
    tiles: list[list[Work]] = []
    queries = keys = 0
    for item in work:
        slots, last = item.job.slots, tiles[-1][-1].job.slots if tiles else ()
        half = len(slots) // 2
        related = half < len(last) and last[half] == slots[half]
        if not tiles or queries + item.count > TILE_QUERIES or not (related or keys < SMALL_TILE_KEYS):
            tiles.append([])
            queries = keys = 0
        tiles[-1].append(item)
        queries += item.count
        keys += len(slots)
    return tiles


class TiledCacheAttention:
    """`slots` is where each of the work's new tokens keeps its KV."""

    def __init__(self, work: list[Work], slots: Tensor, store: KVStore) -> None:
        self._tiles = [_Tile(tile, slots.device) for tile in _tiles(work)]
        self._slots = slots
        self._store = store

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._store.write(layer.index, self._slots, key, value)
        queries = query.split([tile.size for tile in self._tiles])
        return torch.cat([
            attention(layer, q, keys.index_select(0, t.slots), values.index_select(0, t.slots), t.visible(layer.window))
            for t, q in zip(self._tiles, queries, strict=True)
        ])  # fmt: skip
