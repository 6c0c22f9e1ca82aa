"""Several ranks share one tree, so that each stores a part of its activations.

The nodes are dealt out in turn: of three ranks, the first has the nodes 0, 3, 6 and so on. Tokens meet only in
attention. There the ranks trade, so that each has all nodes for a part of the heads, and trade back afterwards. This is
the scheme of DeepSpeed-Ulysses. Attention itself still sees a whole tree, so every backend serves unchanged.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

from buffer.errors import ConfigError
from rollout.model.devices import to_device
from rollout.model.models import AttentionBackend, Layer
from rollout.model.packed_check import why_length_matters
from rollout.model.recurrent import recurrent_layers
from trainer.prefix_tree.packing import Indices, Tree


def cannot_share(model: Any, reason: str) -> ConfigError:
    name = model.config.name_or_path or model.config.model_type
    return ConfigError(
        f"{name} cannot use trainer.context_parallel, because {reason}. Lower that, or leave it out."
    )


def check_sharing(model: Any, ranks: int) -> None:
    """Refuse a model whose shape shows that `ranks` cannot share its sequences."""
    if ranks > 1 and recurrent_layers(model):
        raise cannot_share(model, "its recurrent layers need all of a sequence on one rank")
    if ranks > 1 and (reason := why_length_matters(model.config)):
        raise cannot_share(model, reason)
    if ranks > (heads := getattr(model.config.get_text_config(), "num_attention_heads", 1)):
        raise cannot_share(model, f"each of the {ranks} ranks needs an attention head, and it has {heads}")


@cache
def sharing_group(device_type: str, size: int) -> Any:
    """This rank and its neighbours, `size` in all. Every rank must call this."""
    return init_device_mesh(device_type, (dist.get_world_size() // size, size)).get_group(1)


@cache
def _heads_by_rank(queries: int, keys: int, ranks: int) -> list[tuple[Indices, Indices]]:
    """Each rank's query heads, and the key heads that those read.

    A backend gives each key head equally many query heads. Where a rank's share is not like that, key heads are
    repeated. With 6 query heads, 3 key heads and 2 ranks, the first rank gets [0, 1, 2] and [0, 0, 1].
    """
    shares = []
    for own in np.array_split(np.arange(queries), ranks):
        read, counts = np.unique(own // (queries // keys), return_counts=True)
        shares.append((own, read.repeat(counts // np.gcd.reduce(counts))))
    return shares


class SharedTree:
    """This rank's part of a tree. It is also the attention backend for that part."""

    def __init__(self, tree: Tree, whole: AttentionBackend, group: Any) -> None:
        self._whole, self._group, self._ranks = whole, group, group.size()
        self._total = len(tree.tokens)
        # All ranks get equally many. The last node fills any gap, and its results there are thrown away.
        self.nodes = np.minimum(np.arange(0, self._total, self._ranks) + group.rank(), self._total - 1)
        self._own = tree.predictors % self._ranks == group.rank()
        # The targets that this rank computes. The first is always among them, or a rank with none of its own would
        # have no backward pass, and the others would wait for it.
        self.targets = self._own | (np.arange(len(self._own)) == 0)
        self.predictors = tree.predictors[self.targets] // self._ranks

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, ranks = query.shape[1], key.shape[1], self._ranks
        shares = _heads_by_rank(queries, keys, ranks)
        own, read = shares[self._group.rank()]
        wanted = [np.concatenate([q, queries + k, queries + keys + k]) for q, k in shares]
        by_head = torch.cat([query, key, value], 1).transpose(0, 1)
        sent = by_head.index_select(0, to_device(np.concatenate(wanted), query.device))
        sizes = [len(own), len(read), len(read)]
        got = self._trade(sent, list(map(len, wanted)), [sum(sizes)] * ranks)
        # [ranks x heads, own nodes, size] -> [all nodes, heads, size]
        whole = got.unflatten(0, (ranks, -1)).permute(2, 0, 1, 3).flatten(0, 1)[: self._total]

        if layer.sinks is not None:
            layer = replace(layer, sinks=layer.sinks[own[0] : own[-1] + 1])
        output = self._whole.attend(layer, *whole.split(sizes, 1))

        output = functional.pad(output, (0, 0, 0, 0, 0, -self._total % ranks))
        sent = output.unflatten(0, (-1, ranks)).permute(1, 2, 0, 3).flatten(0, 1)
        return self._trade(sent, [len(own)] * ranks, [len(q) for q, _ in shares]).transpose(0, 1)

    def joined(self, logprobs: Tensor) -> Tensor:
        """From the logprobs of `targets` to those of the whole tree. Only this rank's own have a gradient.

        Every rank then computes the same loss, which may need whole sequences, and sends back its part of the gradient.
        """
        own, places = (
            to_device(array, logprobs.device) for array in (self._own, np.flatnonzero(self.targets))
        )
        spread = logprobs.new_zeros(len(own)).index_copy(0, places, logprobs)
        of_all = spread.detach().masked_fill(~own, 0)
        dist.all_reduce(of_all, group=self._group)
        return torch.where(own, spread, of_all)

    def _trade(self, rows: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        return all_to_all_single_autograd(rows.contiguous(), from_each, to_each, self._group)
