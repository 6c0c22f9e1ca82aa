"""One forward pass of the embedded engine, over KV that lives in numbered slots."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.engines.scheduler import Job, Work
from rollout.models import Layer, attention, head_logits, hidden_states

TILE_QUERIES = 64
SMALL_TILE_KEYS = 384


class KVStore:
    """Keys and values for each layer, as [slots, heads, head size]."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def write(self, layer: int, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = (
                key.new_empty(self._slots, *key.shape[1:]),
                value.new_empty(self._slots, *value.shape[1:]),
            )
        keys, values = self._layers[layer]
        return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)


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
            torch.from_numpy(array).to(device) for array in (slots, key_at, query_at, visible)
        )

    def visible(self, window: int | None) -> Tensor:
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


class _SlotPlan:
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


def compute(model: Any, store: KVStore, work: list[Work]) -> tuple[Tensor, dict[int, int]]:
    """Write the work's KV. Returns its hidden states, and the row of each slot in them."""
    work = sorted(work, key=lambda item: item.job.slots.tobytes())  # shared prefixes side by side
    tokens: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    for item in work:
        new = range(len(item.job.slots) - item.count, len(item.job.slots))
        tokens += item.job.tokens[new.start : new.stop]
        positions += new
        slots += item.job.slots[new.start :]
    table = torch.tensor([tokens, positions, slots], device=model.device)
    hidden = hidden_states(model, table[0], table[1], _SlotPlan(work, table[2], store))
    return hidden, {slot: row for row, slot in enumerate(slots)}


def sample(model: Any, hidden: Tensor, rows: dict[int, int], jobs: list[Job]) -> list[tuple[int, float]]:
    """Each job's next token and its logprob, drawn with the job's own random numbers."""
    shared: dict[tuple[int, float], int] = {}  # jobs at one prefix and temperature share a distribution
    which = [shared.setdefault((rows[job.slots[-1]], job.request.temperature), len(shared)) for job in jobs]
    logits = head_logits(model, hidden[[row for row, _ in shared]])
    logprobs = logits.div_(logits.new_tensor([[temperature] for _, temperature in shared])).log_softmax(-1)
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    draws = cumulative.new_tensor([job.random.random() for job in jobs]) * cumulative[which, -1]
    tokens = torch.stack(
        [
            torch.searchsorted(cumulative[row], draw, right=True)
            for row, draw in zip(which, draws, strict=True)
        ]
    ).clamp_(max=logprobs.shape[1] - 1)
    return list(zip(tokens.tolist(), logprobs[which, tokens].tolist(), strict=True))
