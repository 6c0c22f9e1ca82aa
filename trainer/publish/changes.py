"""Makes one rank's patch: finds the bfloat16 weights that an update changed in its share, and writes them.

The work has two parts. `find` belongs to the update, so on a GPU it runs before the next backward pass is queued.
`write_patch` runs beside that pass. Together they wait for the GPU four times, however many tensors the model has.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.tensor import DTensor

from rollout.model.cores import usable_cores
from rollout.model.devices import to_device
from rollout.model.weights import samples
from rollout.model.weights.layout import saved_layout
from rollout.model.weights.patches import PatchWriter, Sparse
from trainer.distributed.ranks import Ranks
from trainer.distributed.tensor_files import Tensors
from trainer.settings import Config

# A change takes over 3 bytes to send, and a random access to apply. If more than this share of the weights have
# changed, a patch gains little.
MOST_CHANGED = 0.2
MOST_THREADS = 8
# This many values are compared at once: few enough to stay in a CPU's cache, or to take little of a GPU's memory.
CPU_CHUNK = 2**19
GPU_CHUNK = 2**24

_Found = tuple[NDArray[np.int32], NDArray[np.int16]]
"""The positions in a chunk that changed, and the bits of their new values."""


def publishes_patches(config: Config) -> bool:
    """Nearly all float32 weights change in every step, and an adapter is small anyway, so neither is patched."""
    return config.model.dtype == "bfloat16" and config.engine.prove_weights and not config.trainer.lora.rank


class _Chunk(NamedTuple):
    """Consecutive values of the weight `name`, from the position `start` in this rank's share."""

    name: str
    start: int
    master: Tensor
    # The same values in bfloat16, as they were in the last version.
    last: Tensor


class Changes:
    def __init__(
        self,
        rename: Callable[[Tensors], Tensors],
        weights: Tensors,
        ranks: Ranks,
        rounded: Mapping[Tensor, Tensor],
    ) -> None:
        """The weights as they are now count as the last version.

        `rename` puts weights into the layout of the published files. `rounded` has the bfloat16 copies that the
        trainer computes with. Those still hold the last version when `find` runs, so comparing with them costs no
        memory. Any other weight gets a copy of its own, on its device.
        """
        trained = {name: weight for name, weight in weights.items() if weight.requires_grad}
        self._ranks = ranks
        self._layout = saved_layout(rename, trained)
        self._shares: dict[str, tuple[Tensor, int]] = {}
        self._chunks: list[_Chunk] = []
        size = CPU_CHUNK if ranks.device.type == "cpu" else GPU_CHUNK
        for name, weight in trained.items():
            share, offset = _share(weight, ranks)
            if share.numel():
                self._shares[name] = share, offset
                last = rounded[weight].detach() if weight in rounded else share.bfloat16()
                parts = zip(share.view(-1).split(size), last.view(-1).split(size), strict=True)
                self._chunks += [_Chunk(name, n * size, *pair) for n, pair in enumerate(parts)]
        self._most = MOST_CHANGED * sum(len(chunk.master) for chunk in self._chunks)
        # What has changed in each chunk since the last patch. It is [] before any update, and None if that is too much.
        self._found: list[_Found] | None = []
        self._aimed = dict.fromkeys(self._shares, np.empty(0, np.int64))
        self._random = np.random.default_rng()

    def find(self) -> None:
        """Call this after the master weights have changed, and before their `rounded` copies are refreshed."""
        search = _find_on_cpu if self._ranks.device.type == "cpu" else _find_on_gpu
        found = search(self._chunks, self._most) if self._chunks else []
        if found is None or self._found is None:
            self._found = None
        else:
            found = list(map(_merged, self._found, found)) if self._found else found
            self._found = found if sum(len(positions) for positions, _ in found) <= self._most else None

    def write_patch(self, folder: Path) -> bool:
        """Write what `find` found. Returns False, and writes nothing, if too many weights have changed."""
        found, self._found = self._found, []
        if found is None:
            return False
        parts = defaultdict(list)
        for chunk, (positions, values) in zip(self._chunks, found, strict=False):
            parts[chunk.name].append((chunk.start, positions, values))
        patch = PatchWriter()

        def add_changes(name: str) -> None:
            changed = np.concatenate([at.astype(np.int64) + start for start, at, _ in parts[name]])
            values = np.concatenate([values for *_, values in parts[name]])
            share, offset = self._shares[name]
            patch.add("changes", self._layout.place([(name, Sparse(changed + offset, values))]))
            # If a weight has not changed, its sample stays where it last changed. That still catches an engine
            # which skipped that version and failed to apply it.
            if len(changed):
                self._aimed[name] = samples.aim(share.shape, changed, self._random)

        with _threads() as threads:
            list(threads.map(add_changes, parts))
        if self._shares:
            self._add_sample(patch)
        patch.write(folder, self._ranks.rank)
        return True

    def _add_sample(self, patch: PatchWriter) -> None:
        """The sample comes from the master weights, not from our copy, so that it also catches a wrong patch."""
        shares = [share for share, _ in self._shares.values()]
        chosen = [
            samples.choose(share.shape, aimed, self._random)
            for share, aimed in zip(shares, self._aimed.values(), strict=True)
        ]
        sizes = list(map(len, chosen))
        indices = to_device(np.concatenate(chosen), self._ranks.device).split(sizes)
        taken = torch.cat([share.take(at) for share, at in zip(shares, indices, strict=True)])
        for name, at, values in zip(self._shares, chosen, _bits(taken).cpu().split(sizes), strict=True):
            sample = Sparse(at + self._shares[name][1], values.numpy())
            patch.add("sample", self._layout.place([(name, sample)]))


def _merged(earlier: _Found, later: _Found) -> _Found:
    """The changes of two updates in a row. Where both changed a value, the later one counts."""
    positions, first = np.unique(np.concatenate([later[0], earlier[0]]), return_index=True)
    return positions, np.concatenate([later[1], earlier[1]])[first]


def _share(weight: Tensor, ranks: Ranks) -> tuple[Tensor, int]:
    """This rank's part of a weight, and the position at which it begins. FSDP shards the first dimension."""
    if isinstance(weight, DTensor):
        rows = -(-len(weight) // ranks.size)
        return weight.detach().to_local(), ranks.rank * rows * prod(weight.shape[1:])  # type: ignore[attr-defined]
    return weight.detach() if ranks.rank == 0 else weight.new_empty(0), 0


def _find_on_cpu(chunks: list[_Chunk], most: float) -> list[_Found] | None:
    """Bring each chunk's `last` up to date. Returns what changed, or None if more than `most` values did."""
    counts: list[int] = []

    def compare(chunk: _Chunk) -> _Found:
        old, new = _bits(chunk.last).numpy(), _bits(chunk.master).numpy()
        # NumPy finds them several times as fast as torch does.
        at = np.flatnonzero(new != old) if sum(counts) <= most else np.empty(0, np.int64)
        counts.append(len(at))
        old[:] = new
        return at.astype(np.int32), new[at]

    with _threads() as threads:
        found = list(threads.map(compare, chunks))
    return found if sum(counts) <= most else None


def _find_on_gpu(chunks: list[_Chunk], most: float) -> list[_Found] | None:
    """Like `_find_on_cpu`.

    `nonzero` would wait for the GPU in every chunk, to learn the size of its result. So all the sizes are counted
    first and read back together, and the results go into two arrays that are read back whole.
    """

    def differs(chunk: _Chunk) -> Tensor:
        return _bits(chunk.master) != _bits(chunk.last)

    counts = torch.stack([differs(chunk).sum() for chunk in chunks]).cpu().tolist()
    found = None
    if sum(counts) <= most:
        positions = chunks[0].master.new_empty(sum(counts), dtype=torch.int32)
        values = torch.empty_like(positions, dtype=torch.int16)
        for chunk, at, new in zip(chunks, positions.split(counts), values.split(counts), strict=True):
            at.copy_(torch.nonzero_static(differs(chunk), size=len(at))[:, 0])
            new.copy_(_bits(chunk.master.index_select(0, at)))
        on_host = zip(positions.cpu().split(counts), values.cpu().split(counts), strict=True)
        found = [(at.numpy(), new.numpy()) for at, new in on_host]
    for chunk in chunks:
        chunk.last.copy_(chunk.master)
    return found


def _bits(values: Tensor) -> Tensor:
    return values.bfloat16().view(torch.int16)


def _threads() -> ThreadPoolExecutor:
    # Torch's own number of threads is no guide here, because torchrun sets it to 1.
    return ThreadPoolExecutor(min(usable_cores(), MOST_THREADS))
