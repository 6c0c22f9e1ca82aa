"""Flash attention that reads the KV store in place, in Triton.

PyTorch's own paged kernel takes pages of 256 tokens, and is not in 2.11. Here a page is one token, as
in the prefix cache. paged_attention.py describes the arguments.
"""

from typing import Any

import torch
import triton
from torch import Tensor
from triton import language as tl


@triton.jit  # type: ignore[untyped-decorator]
def paged_attention_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    table: tl.tensor,
    blocks: tl.tensor,
    scale: tl.float32,
    WINDOW: tl.constexpr,  # 0 for none
    SOFTCAP: tl.constexpr,  # 0 for none
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,  # query heads for each key head
    SIZE: tl.constexpr,  # of a head
    PADDED_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program takes one block's queries, under HEADS query heads that share a key head, KEYS keys at a time."""
    block, key_head = blocks + 4 * tl.program_id(0), tl.program_id(1)
    first_row, count = tl.load(block), tl.load(block + 1)
    path, length = table + tl.load(block + 2), tl.load(block + 3)

    # Each row of the products is one query under one head. Spare rows repeat real ones, and are not stored.
    rows, dims = tl.arange(0, QUERIES * HEADS), tl.arange(0, PADDED_SIZE)[None, :]
    token, head = rows // HEADS, tl.program_id(2) * HEADS + rows % HEADS
    real = (token < count) & (head < SHARING)
    token, head = tl.minimum(token, count - 1), tl.minimum(head, SHARING - 1)
    position = (length - count + token)[:, None]
    at = (((first_row + token).to(tl.int64) * KEY_HEADS + key_head) * SHARING + head)[:, None] * SIZE + dims
    q = tl.load(query + at, mask=dims < SIZE, other=0.0)

    # The softmax is accumulated in one sweep, relative to the highest score so far.
    highest = tl.full([QUERIES * HEADS], -1e30, tl.float32)
    total = tl.zeros([QUERIES * HEADS], tl.float32)
    result = tl.zeros([QUERIES * HEADS, PADDED_SIZE], tl.float32)
    begin = tl.maximum(length - count + 1 - WINDOW, 0) if WINDOW else 0
    for start in range(begin, length, KEYS):
        columns = start + tl.arange(0, KEYS)
        slots = tl.load(path + tl.minimum(columns, length - 1)).to(tl.int64)  # never a slot that is unwritten
        stored = (slots * KEY_HEADS + key_head)[:, None] * SIZE + dims
        k = tl.load(keys + stored, mask=dims < SIZE, other=0.0)
        v = tl.load(values + stored, mask=dims < SIZE, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)  # tanh
        visible = columns[None, :] <= position
        if WINDOW:
            visible = visible & (columns[None, :] > position - WINDOW)
        scores = tl.where(visible, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        total = total * rescale + tl.sum(weights, 1)
        result = result * rescale[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        highest = higher
    result = result / total[:, None]
    tl.store(output + at, result.to(q.dtype), mask=real[:, None] & (dims < SIZE))


def constants(query: Tensor, keys: Tensor, block_queries: int, window: int, softcap: float) -> dict[str, Any]:
    """All that the kernel is compiled for. None of it depends on a length or on the number of requests."""
    _, key_heads, size = keys.shape
    sharing, padded = query.shape[1] // key_heads, max(16, triton.next_power_of_2(size))
    wide = padded * query.element_size() > 256  # such rows fill the shared memory sooner
    return {
        "WINDOW": window,
        "SOFTCAP": softcap,
        "KEY_HEADS": key_heads,
        "SHARING": sharing,
        "SIZE": size,
        "PADDED_SIZE": padded,
        "QUERIES": block_queries,
        # The matrix units need at least 16 rows.
        "HEADS": max(16 // block_queries, min(triton.next_power_of_2(sharing), 2 if wide else 4)),
        "KEYS": 32 if wide else 64,
        "num_stages": 2,
    }


def launch(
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
    output, fixed = torch.empty_like(query), constants(query, keys, block_queries, window, softcap)
    grid = (len(blocks), fixed["KEY_HEADS"], triton.cdiv(fixed["SHARING"], fixed["HEADS"]))
    paged_attention_kernel[grid](query, keys, values, output, table, blocks, scale, **fixed)
    return output
