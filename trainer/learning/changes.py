"""Finds the bfloat16 weights that have changed since the last version, in one rank's share of the model."""

from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from rollout.weights import samples
from rollout.weights.layout import saved_layout
from rollout.weights.patches import PatchWriter, Sparse
from trainer.distributed.ranks import Ranks
from trainer.model.original import Original

# A change takes over 3 bytes to send and a random access to apply, so beyond this share a patch gains little.
MOST_CHANGED = 0.2
MOST_THREADS = 8
CPU_CHUNK = 2**19  # values compared at once, few enough to stay in the processor's cache
GPU_CHUNK = 2**24  # and to take little of a GPU's memory


class Changes:
    """It keeps the last version of its share on the host, at 2 bytes a weight."""

    def __init__(self, original: Original, weights: dict[str, Tensor], ranks: Ranks) -> None:
        self._weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self._ranks = ranks
        self._layout = saved_layout(original.rename, self._weights)
        shares = {name: self._share(weight)[0] for name, weight in self._weights.items()}
        self._published = {name: share.to("cpu", torch.bfloat16, copy=True) for name, share in shares.items()}
        self._aimed = dict.fromkeys(shares, np.empty(0, np.int64))
        self._random = np.random.default_rng()

    def write_patch(self, folder: Path) -> bool:
        """Take the weights as published. False, with nothing written, if too many of them have changed."""
        patch, most = PatchWriter(), MOST_CHANGED * sum(map(Tensor.numel, self._published.values()))
        counts: list[int] = []

        def add(name: str) -> None:
            if sum(counts) > most:
                self._published[name].copy_(self._share(self._weights[name])[0])
            else:
                counts.append(self._add(name, patch))

        with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS)) as threads:
            list(threads.map(add, (name for name, share in self._published.items() if share.numel())))
        if worthwhile := sum(counts) <= most:
            patch.write(folder, self._ranks.rank)
        return worthwhile

    def _add(self, name: str, patch: PatchWriter) -> int:
        """Returns how many of the weight's values have changed."""
        share, offset = self._share(self._weights[name])
        changed, values = _update(self._published[name].view(-1), share.view(-1))
        patch.add("changes", self._layout.place([(name, Sparse(changed + offset, values))]))
        # A weight that has not changed is still sampled where it last did, for engines that skip versions.
        if len(changed):
            self._aimed[name] = samples.aim(share.shape, changed, self._random)
        at = samples.choose(share.shape, self._aimed[name], self._random)
        # The sample is taken from the masters and not from our copy, so that it checks the making of patches too.
        sampled = _bits(share.take(torch.from_numpy(at).to(share.device))).cpu().numpy()
        patch.add("sample", self._layout.place([(name, Sparse(at + offset, sampled))]))
        return len(changed)

    def _share(self, weight: Tensor) -> tuple[Tensor, int]:
        """This rank's part of a weight, and the position at which it begins. FSDP shards the first dimension."""
        if isinstance(weight, DTensor):
            rows = -(-len(weight) // self._ranks.size)
            return weight.detach().to_local(), self._ranks.rank * rows * prod(weight.shape[1:])  # type: ignore[attr-defined]
        return weight.detach() if self._ranks.rank == 0 else weight.new_empty(0), 0


def _update(published: Tensor, master: Tensor) -> Sparse:
    """Bring the flat `published` up to `master`, rounded. Returns what changed."""
    chunk, positions, values = CPU_CHUNK if master.is_cpu else GPU_CHUNK, [], []
    for start in range(0, len(master), chunk):
        old, new = _bits(published[start : start + chunk]), _bits(master[start : start + chunk])
        if master.is_cpu:  # where NumPy finds them several times as fast
            at = np.flatnonzero(new.numpy() != old.numpy())
            values.append(new.numpy()[at])
        else:
            there = (new != old.to(new.device)).nonzero()[:, 0]
            at = there.cpu().numpy()
            values.append(new[there].cpu().numpy())
        old.numpy()[at] = values[-1]
        positions.append(at + start)
    return Sparse(np.concatenate(positions), np.concatenate(values))


def _bits(values: Tensor) -> Tensor:
    return values.bfloat16().view(torch.int16)
