"""The embedded engine's portable attention: one masked call for each tile of neighbouring requests."""

import numpy as np
import torch
from torch import Tensor

from rollout.engines.embedded.kv_store import KVStore
from rollout.engines.embedded.scheduler import Work
from rollout.model.devices import to_device
from rollout.model.models import Layer, attention

TILE_QUERIES = 64
SMALL_TILE_KEYS = 384


class _Tile:
    """Neighbouring requests that attend together, so that their shared prefix is read once."""

    def __init__(self, work: list[Work], device: torch.device) -> None:
        self._masks: dict[tuple[int | None, int], Tensor] = {}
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

    def visible(self, window: int | None, repeats: int) -> Tensor:
        """The mask, [queries x repeats, slots]. All layers share it."""
        if (window, repeats) not in self._masks:
            mask = (
                self._visible & (self._key_at > self._query_at[:, None] - window) if window else self._visible
            )
            self._masks[window, repeats] = mask.repeat_interleave(repeats, 0) if repeats > 1 else mask
        return self._masks[window, repeats]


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
        self._decoding = all(item.count == 1 for item in work)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._store.write(layer.index, self._slots, key, value)
        # In decoding, the query heads that share a key head go in as more rows of one head, so keys are read once.
        fold = query.shape[1] // key.shape[1] if self._decoding and layer.sinks is None else 1
        rows = query.unflatten(1, (-1, fold)).transpose(1, 2).flatten(0, 1)
        outputs = []
        for tile, own in zip(
            self._tiles, rows.split([tile.size * fold for tile in self._tiles]), strict=True
        ):
            seen = keys.index_select(0, tile.slots), values.index_select(0, tile.slots)
            outputs.append(attention(layer, own, *seen, tile.visible(layer.window, fold)))
        return torch.unflatten(torch.cat(outputs), 0, (-1, fold)).transpose(1, 2).flatten(1, 2)
