"""Slow and plain stand-ins for flash attention and for the engine's Triton kernel, which need a GPU.

Importing this makes them the CPU's kernels. `kernels = "fused"` then runs on a CPU all the code that a GPU
would run around them. The simulated GPU uses them too.
"""

from itertools import pairwise

import torch

from rollout.engines.embedded.paged_attention import paged_attention as paged_operator
from rollout.model.models import Layer, plain_attention


def _sequences(query, key, query_starts, key_starts, most_queries, most_keys):
    """Each sequence's queries and keys. It asserts what the real kernel assumes without checking."""
    for tensor, starts, most in ((query, query_starts, most_queries), (key, key_starts, most_keys)):
        assert starts.dtype == torch.int32 and tensor.stride(-1) == 1 and tensor.dtype == query.dtype
        assert starts[0] == 0 and starts[-1] == len(tensor) and starts.diff().max() <= most
    for queries, keys in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        yield slice(*queries), slice(*keys)


def _for_each_query_head(query, *keys_or_values):
    return (each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in keys_or_values)


def _scores(query, key, causal, scale=None, window_size_left=None, window_size_right=None):
    """[heads, queries, keys]. The last query lines up with the last key, and a window of -1 has no limit."""
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * (scale or query.shape[-1] ** -0.5)
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    for reach, limit in ((distance, window_size_left), (-distance, 0 if causal else window_size_right)):
        if limit not in (None, -1):
            scores.masked_fill_(reach > limit, -torch.inf)
    return scores


def flash_forward(query, key, value, *rest, **options):
    """As aten::_flash_attention_forward, for sequences that are laid end to end."""
    *layout, _dropout, causal, _debug = rest
    output, log_sums = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for rows, columns in _sequences(query, key, *layout):
        k, v = _for_each_query_head(query, key[columns], value[columns])
        scores = _scores(query[rows], k, causal, **options)
        output[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)
        log_sums[:, rows] = scores.logsumexp(-1)
    return output, log_sums, torch.empty(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def flash_backward(upstream, query, key, value, output, log_sums, *rest, **options):
    """As aten::_flash_attention_backward. Like it, this relies on the output and log-sums that it is given."""
    *layout, _dropout, causal, _random_state, _unused = rest
    for_query, for_key, for_value = map(torch.empty_like, (query, key, value))
    sharing = query.shape[1] // key.shape[1]
    for rows, columns in _sequences(query, key, *layout):
        q, grad = query[rows].float(), upstream[rows].float()
        k, v = _for_each_query_head(query, key[columns], value[columns])
        weights = (_scores(q, k, causal, **options) - log_sums[:, rows, None]).exp()
        for_weights = torch.einsum("qhd,khd->hqk", grad, v)
        for_scores = weights * (for_weights - (grad * output[rows]).sum(-1).T[..., None])
        for_scores *= options.get("scale") or q.shape[-1] ** -0.5
        for_query[rows] = torch.einsum("hqk,khd->qhd", for_scores, k)
        for_key[columns] = torch.einsum("hqk,qhd->khd", for_scores, q).unflatten(1, (-1, sharing)).sum(2)
        for_value[columns] = torch.einsum("hqk,qhd->khd", weights, grad).unflatten(1, (-1, sharing)).sum(2)
    return for_query, for_key, for_value


def paged_attention(query, keys, values, table, blocks, _block_queries, scale, window, softcap):
    """As the operator in rollout/engines/embedded/paged_attention.py."""
    layer, output = Layer(0, scale, window, softcap), torch.empty_like(query)
    for first, count, begin, length in blocks.tolist():
        rows, slots = slice(first, first + count), table[begin : begin + length]
        output[rows] = plain_attention(layer, query[rows], keys[slots], values[slots])
    return output


_library = torch.library.Library("aten", "IMPL")
_library.impl("_flash_attention_forward", flash_forward, "CPU")
_library.impl("_flash_attention_backward", flash_backward, "CPU")
paged_operator.register_kernel("cpu", paged_attention)
