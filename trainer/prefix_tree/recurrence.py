"""Recurrent layers over a tree. A shared run of tokens is computed once, and its state is carried into each branch.

The layers' own code does the computing. It takes and leaves its state in a transformers cache, as in generation.

    prompt ------------ reply 1      call 1: the prompt
                    \\-- reply 2      call 2: both replies as a batch, each from a copy of the prompt's state
"""

from copy import copy, deepcopy
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache

from rollout.model.devices import random_tensors, self_check, to_device
from rollout.model.recurrent import run_layer
from trainer.prefix_tree.packing import Indices, Tree, tree_of

SHORTEST_RUN = (
    32  # fewer shared tokens are computed again for each branch, which costs less than another call
)


class _Call(NamedTuple):
    after: int  # the call whose state it starts from. 0 stands for the empty state
    nodes: Indices  # [sequences, tokens]
    lengths: list[int]  # beyond its length, a sequence is padding


class _State(DynamicCache):
    def forked(self, index: int, sequences: int, device: torch.device) -> "_State":
        """A cache in which each of several sequences goes on from this one's state, in the layer `index`."""
        fork, layer = copy(self), copy(self.layers[index])
        for name, part in vars(layer).items():
            if isinstance(part, dict):
                setattr(layer, name, dict(part))
            elif isinstance(part, Tensor):
                # A count of tokens. The cache's own copy of it to the GPU would wait for all queued work.
                setattr(layer, name, part.to(device, non_blocking=True, copy=True))
        layer.reorder_cache(torch.zeros(sequences, dtype=torch.long, device=device))  # type: ignore[arg-type]
        fork.layers = [*self.layers[:index], layer, *self.layers[index + 1 :]]
        return fork

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Tensor:
        # The cache overwrites its state in place, and the backward pass needs the old one. Reordering makes a copy.
        same_order: Any = torch.arange(len(recurrent_states), device=recurrent_states.device)
        self.layers[layer_idx].reorder_cache(same_order)
        return super().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)


class TreeRecurrence:
    def __init__(self, tree: Tree, config: Any, device: torch.device) -> None:
        self._empty = _State(config=config)
        self._calls = _plan([path for _, path in tree.branches()])
        inputs = np.concatenate([call.nodes.ravel() for call in self._calls])
        is_real = np.concatenate(
            [
                (np.arange(call.nodes.shape[1]) < np.array(call.lengths)[:, None]).ravel()
                for call in self._calls
            ]
        )
        # Where each node's result is, among the results of all calls.
        outputs = np.empty(len(tree.tokens), np.int64)
        outputs[inputs[is_real]] = np.flatnonzero(is_real)
        self._inputs, self._outputs = to_device(inputs, device), to_device(outputs, device)

    def __call__(self, layer: Any, states: Tensor) -> Tensor:
        inputs = states.index_select(0, self._inputs).split([call.nodes.size for call in self._calls])
        caches, outputs = [self._empty], []
        for call, given in zip(self._calls, inputs, strict=True):
            caches.append(caches[call.after].forked(layer.layer_idx, len(call.nodes), states.device))
            outputs.append(run_layer(layer, given.view(*call.nodes.shape, -1), caches[-1]).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._outputs)


def _plan(paths: list[Indices]) -> list[_Call]:
    """`paths` are in depth-first order. Calls are numbered from 1, and come after those that they start from."""
    calls: list[_Call] = []
    pending = [(0, paths)]  # a call, and what is left of the paths that go on from it
    while pending:
        after, rests = pending.pop()
        leaves = []
        for _, alike in groupby(rests, key=lambda rest: rest[:SHORTEST_RUN][-1]):
            first, *others = group = list(alike)
            shared = len(np.intersect1d(first, group[-1], assume_unique=True))
            if others and shared >= SHORTEST_RUN:
                calls.append(_Call(after, first[None, :shared], [shared]))
                pending.append((len(calls), [rest[shared:] for rest in group if len(rest) > shared]))
            else:
                leaves += group
        calls += _batches(after, leaves)
    return calls


def _batches(after: int, leaves: list[Indices]) -> list[_Call]:
    """Nothing goes on from a leaf, so it can be padded. A batch ends where a leaf is under half of its first."""
    batches: list[list[Indices]] = []
    for leaf in sorted(leaves, key=len, reverse=True):
        if not batches or len(batches[-1][0]) > max(2 * len(leaf), SHORTEST_RUN):
            batches.append([])
        batches[-1].append(leaf)
    calls = []
    for batch in batches:
        width = max(len(batch[0]), 2)  # for one token a layer takes a decoding kernel, which has no gradient
        nodes = np.stack([np.pad(leaf, (0, width - len(leaf)), "edge") for leaf in batch])
        calls.append(_Call(after, nodes, [len(leaf) for leaf in batch]))
    return calls


@torch.enable_grad()
def check_recurrence(original: nn.Module, config: Any, like: Tensor) -> str | None:
    """The self-check for one kind of layer: outputs and gradients on a tree in which a state is carried twice."""
    layer, stem, fork = deepcopy(original).to(like), list(range(1, 2 * SHORTEST_RUN + 12)), SHORTEST_RUN + 3
    tree = tree_of(stem, [*stem[:-4], 0, 0], [*stem[:fork], 0, 0, 0, 0, 0, 0], [1, 0, 0])
    shape = (len(tree.tokens), config.get_text_config().hidden_size)
    states, upstream = random_tensors(like, shape, shape)
    path = to_device(next(path for path in tree.paths if len(path) == fork + 5), like.device)
    reach = max(conv.kernel_size[0] for conv in layer.children() if isinstance(conv, nn.Conv1d)) - 1

    def with_gradients(run: Any) -> list[Tensor]:
        output = run(layer, given := states.detach().requires_grad_())
        branch = path[fork:]
        (of_branch,) = torch.autograd.grad(output[branch], given, upstream[branch], retain_graph=True)
        # A lost state can look like rounding. But then no gradient at all gets back past the convolution's reach.
        through_state = of_branch[path[: fork - reach]].any()
        return [output.detach(), *torch.autograd.grad(output, given, upstream), through_state]

    def by_branch(layer: nn.Module, given: Tensor) -> Tensor:
        branches = tree.branches()
        return torch.cat(
            [run_layer(layer, given[path][None])[0, at - path[-1] - 1 :] for at, path in branches]
        )

    return self_check(
        f"Carrying the state of {type(layer).__name__} into branches",
        like,
        lambda: with_gradients(TreeRecurrence(tree, config, like.device)),
        lambda: with_gradients(by_branch),
    )
