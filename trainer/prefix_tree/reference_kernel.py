"""Variable-length flash attention has no CPU kernel. Importing this supplies a slow and plain one.

With it, `trainer.kernels = "fused"` runs on a CPU all the code that a GPU would run around the kernel.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.attention.varlen
from torch import Tensor

from rollout.modeling.models import Layer, attention_weights, plain_attention


def _sequences(
    query: Tensor, key: Tensor, query_starts: Tensor, key_starts: Tensor, most_queries: int, most_keys: int
) -> Iterator[tuple[slice, slice]]:
    """Each sequence's queries and keys. It asserts what the real kernel assumes without checking."""
    for tensor, starts, most in ((query, query_starts, most_queries), (key, key_starts, most_keys)):
        assert starts.dtype == torch.int32 and tensor.stride(-1) == 1 and tensor.dtype == query.dtype
        assert starts[0] == 0 and starts[-1] == len(tensor) and starts.diff().max() <= most
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        yield slice(*queries), slice(*keys)


def _layer(scale: float | None, window: list[int]) -> Layer:
    earlier, later = window  # how many keys a query sees on each side of its own. -1 is all
    assert later == 0, "only causal attention is implemented"
    return Layer(0, scale, earlier + 1 if earlier >= 0 else None, None)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    most_queries: int,
    most_keys: int,
    _causal: bool,
    scale: float | None,
    window: list[int],
    *_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    output = torch.empty_like(query)
    for rows, columns in _sequences(query, key, query_starts, key_starts, most_queries, most_keys):
        output[rows] = plain_attention(_layer(scale, window), query[rows], key[columns], value[columns])
    return output, torch.empty(query.shape[1], len(query)), torch.empty(2, dtype=torch.uint64)


def _backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _output: Tensor,
    _log_sums: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    most_queries: int,
    most_keys: int,
    _causal: bool,
    _random_state: Tensor,
    scale: float | None,
    window: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient is written out, since autograd is switched off inside an operator."""
    for_query, for_key, for_value = map(torch.empty_like, (query, key, value))
    sharing = query.shape[1] // key.shape[1]
    for rows, columns in _sequences(query, key, query_starts, key_starts, most_queries, most_keys):
        q, grad = query[rows].float(), upstream[rows].float()
        k, v = (tensor[columns].float().repeat_interleave(sharing, 1) for tensor in (key, value))
        weights = attention_weights(_layer(scale, window), q, k)
        for_weights = torch.einsum("qhd,khd->hqk", grad, v)
        for_scores = weights * (for_weights - (weights * for_weights).sum(-1, keepdim=True))
        for_scores *= scale or q.shape[-1] ** -0.5
        for_query[rows] = torch.einsum("hqk,khd->qhd", for_scores, k)
        for_key[columns] = torch.einsum("hqk,qhd->khd", for_scores, q).unflatten(1, (-1, sharing)).sum(2)
        for_value[columns] = torch.einsum("hqk,qhd->khd", weights, grad).unflatten(1, (-1, sharing)).sum(2)
    return for_query, for_key, for_value


torch.library.register_kernel("torch_attn::_varlen_attn", "cpu", _forward)
torch.library.register_kernel("torch_attn::_varlen_attn_backward", "cpu", _backward)
