"""Finds the bfloat16 weights that have changed since the last version, in one rank's share of the model."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rollout.weights import samples
from rollout.weights.layout import saved_layout
from rollout.weights.patches import PatchWriter, Sparse
from trainer.distributed.ranks import Ranks

# A change takes over 3 bytes to send and a random access to apply, so beyond this share a patch gains little.
MOST_CHANGED = 0.2
CPU_CHUNK, GPU_CHUNK = (
    2**19,
    2**26,
)  # values compared at once: to stay in cache, and to bound the memory taken


class Changes:
    """It keeps the last version of its share on the host, at 2 bytes a weight."""

    def __init__(self, model: Any, weights: dict[str, Tensor], ranks: Ranks) -> None:
        self._weights = {name: weight for name, weight in weights.items() if weight.is_floating_point()}
        self._ranks = ranks
        self._layout = saved_layout(model, self._weights)
        shares = {name: self._share(weight)[0] for name, weight in self._weights.items()}
        self._published = {name: share.to("cpu", torch.bfloat16, copy=True) for name, share in shares.items()}
        self._aimed = dict.fromkeys(shares, np.empty(0, np.int64))
        self._random = np.random.default_rng()

    def write_patch(self, folder: Path) -> bool:
        """Take the weights as published. False, with nothing written, if too many of them have changed."""
        patch, room = PatchWriter(), MOST_CHANGED * sum(map(Tensor.numel, self._published.values()))
        for name, weight in self._weights.items():
            (share, offset), published = self._share(weight), self._published[name]
            if room < 0:
                published.copy_(share)
            elif share.numel():
                changed = _update(published.view(-1), share.view(-1))
                room -= len(changed)
                # A weight that did not change this time is still sampled where it last did, for engines that skip.
                if len(changed):
                    self._aimed[name] = samples.aim(share.shape, changed, self._random)
                sample = samples.choose(share.shape, self._aimed[name], self._random)
                bits = published.view(-1).view(torch.int16).numpy()
                patch.add("changes", self._layout.place([(name, Sparse(changed + offset, bits[changed]))]))
                patch.add(
                    "sample", self._layout.place([(name, Sparse(sample + offset, _bits(share, sample)))])
                )
        if room >= 0:
            patch.write(folder, self._ranks.rank)
        return room >= 0

    def _share(self, weight: Tensor) -> tuple[Tensor, int]:
        """This rank's part of a weight, and the position at which it begins. FSDP shards the first dimension."""
        if isinstance(weight, DTensor):
            rows = -(-len(weight) // self._ranks.size)
            return weight.detach().to_local(), self._ranks.rank * rows * prod(weight.shape[1:])  # type: ignore[attr-defined]
        return weight.detach() if self._ranks.rank == 0 else weight.new_empty(0), 0


def _update(published: Tensor, master: Tensor) -> samples.Positions:
    """Bring the flat `published` up to `master`, rounded. Returns the positions that changed."""
    chunk, found = CPU_CHUNK if master.is_cpu else GPU_CHUNK, []
    bits = published.view(torch.int16)
    for start in range(0, len(master), chunk):
        old = bits[start : start + chunk].numpy()
        new = master[start : start + chunk].bfloat16().view(torch.int16)
        if master.is_cpu:  # where NumPy finds them several times as fast
            at = np.flatnonzero(new.numpy() != old)
            old[at] = new.numpy()[at]
        else:
            there = (new != torch.from_numpy(old).to(new.device)).nonzero()[:, 0]
            old[at := there.cpu().numpy()] = new[there].cpu().numpy()
        found.append(at + start)
    return np.concatenate(found)


def _bits(master: Tensor, positions: samples.Positions) -> Any:
    """From the masters and not from our copy, so that the read-back also checks the making of patches."""
    return (
        master.take(torch.from_numpy(positions).to(master.device)).bfloat16().view(torch.int16).cpu().numpy()
    )
