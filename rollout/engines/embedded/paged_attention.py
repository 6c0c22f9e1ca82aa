"""The embedded engine's fused attention: one call a layer, for any number of requests.

`table` holds the slots of each request's context, one request after another. A request's new tokens are
cut into blocks, and a row of `blocks` has four numbers: the block's first row among the queries, its
number of queries, where its request begins in `table`, and the length of the context up to its last query.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engines.embedded.kv_store import KVStore
from rollout.model.devices import random_tensors, self_check, to_device
from rollout.model.models import Layer, plain_attention

PREFILL_QUERIES = 16  # the most queries in a block. In a pure decode step, each block has one

Paths = Sequence[tuple[Sequence[int], int]]
"""For each request: the slots of its context, and how many of the last ones are new."""


@torch.library.custom_op("saltstream::paged_attention", mutates_args=())
def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    blocks: Tensor,
    block_queries: int,
    scale: float,
    window: int,
    softcap: float,
) -> Tensor:
    """`query` and the result are [new tokens, heads, head size]."""
    if not query.is_cuda:
        raise NotImplementedError("its kernel needs a GPU")
    from rollout.engines.embedded.paged_kernel import launch

    return launch(query, keys, values, table, blocks, block_queries, scale, window, softcap)


paged_attention.register_fake(lambda query, *_: torch.empty_like(query))


def lay_out(paths: Paths) -> tuple[NDArray[np.int32], NDArray[np.int32], int]:
    """`table`, `blocks`, and the most queries in a block."""
    size = PREFILL_QUERIES if any(new > 1 for _, new in paths) else 1
    blocks, row, begin = [], 0, 0
    for slots, new in paths:
        for done in range(0, new, size):
            count = min(size, new - done)
            blocks.append((row + done, count, begin, len(slots) - new + done + count))
        row, begin = row + new, begin + len(slots)
    return np.concatenate([slots for slots, _ in paths], dtype=np.int32), np.array(blocks, np.int32), size


@dataclass
class PagedAttention:
    store: KVStore
    slots: Tensor  # [new tokens], where each keeps its KV
    table: Tensor  # [context tokens of all requests]
    blocks: Tensor  # [blocks, 4]
    block_queries: int

    @classmethod
    def of(cls, paths: Paths, slots: Tensor, store: KVStore) -> "PagedAttention":
        table, blocks, size = lay_out(paths)
        return cls(store, slots, to_device(table, slots.device), to_device(blocks, slots.device), size)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.store.write(layer.index, self.slots, key, value)
        options = (layer.scale or query.shape[-1] ** -0.5, layer.window or 0, layer.softcap or 0.0)
        output: Tensor = paged_attention(
            query.contiguous(), keys, values, self.table, self.blocks, self.block_queries, *options
        )
        return output


def check_paged(layer: Layer, query: Tensor, key: Tensor) -> str | None:
    """The self-check for one kind of layer: three prompts in scattered slots, then a decode step."""
    slots = np.random.default_rng(0).permutation(256)
    q, k, v = random_tensors(query, (256, *query.shape[1:]), (256, *key.shape[1:]), (256, *key.shape[1:]))
    contexts = [slots[:150], np.concatenate([slots[:70], slots[150:172]]), slots[172:175]]
    prefill = [(context[:-1], new) for context, new in zip(contexts, (149, 21, 2), strict=True)]
    passes = [prefill, [(context, 1) for context in contexts]]

    def fast() -> list[Tensor]:
        store, outputs = KVStore(256), []
        for paths in passes:
            new = to_device(np.concatenate([path[-count:] for path, count in paths]), query.device)
            output = PagedAttention.of(paths, new, store).attend(layer, q[new], k[new], v[new])  # type: ignore[arg-type]
            outputs += output.split([count for _, count in paths])
        return outputs

    def plain() -> list[Tensor]:
        return [plain_attention(layer, q[p[-new:]], k[p], v[p]) for paths in passes for p, new in paths]

    return self_check("The engine's fused attention", query, fast, plain)
