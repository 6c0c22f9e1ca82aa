"""Tensors to and from safetensors files of bounded size.

The files do not depend on the number of ranks. Ranks take turns to gather one and write it, so none
holds more than a few files at a time, and any number of ranks can read them back.
"""

import errno
import os
import shutil
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from trainer.distributed.ranks import Ranks

FILE_BYTES = 2**28
# Several files are written at once, because one thread fills the page cache far more slowly than memory allows.
FILES_AT_ONCE = 3
# This many values are cast at once on their way to the host.
COPY_CHUNK = 2**24

Tensors = dict[str, Tensor]


class Share(NamedTuple):
    """What this rank has of a tensor. FSDP shards the first dimension, so the whole is the shares end to end."""

    values: Tensor
    # The shape of the whole tensor.
    shape: torch.Size
    # If the tensor is not sharded, every rank has all of it.
    sharded: bool
    trained: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Share":
        values = tensor.detach()
        if isinstance(values, DTensor):
            return cls(values.to_local(), tensor.shape, True, tensor.requires_grad)
        return cls(values, tensor.shape, False, tensor.requires_grad)

    def copied_to_host(self) -> "Share":
        return self._replace(values=self.values.to("cpu", copy=True))


def shares_of(tensors: Tensors) -> dict[str, Share]:
    return {name: Share.of(tensor) for name, tensor in tensors.items()}


def write_tensors(
    tensors: dict[str, Share],
    folder: Path,
    stem: str,
    ranks: Ranks,
    dtype: torch.dtype = torch.float32,
    rename: Callable[[Tensors], Tensors] = dict,
    most: float | None = None,
    together: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Every rank must call this. Returns the file of each tensor that this rank wrote.

    Only weights that train are cast to `dtype`. Others, such as a router's float32 bias, may need their precision. A
    file holds about `most` bytes. `rename` is given one file's tensors at a time, so tensors that it joins must be
    in one file. To ensure that, map their names to the same value in `together`.
    """
    files = _split(tensors, dtype.itemsize, most or FILE_BYTES, together or {})
    written: dict[str, str] = {}
    saving: deque[Future[None]] = deque()
    with ThreadPoolExecutor(FILES_AT_ONCE) as threads:
        for first in range(0, len(files), ranks.size):
            if len(saving) == FILES_AT_ONCE:
                saving.popleft().result()
            own = {}
            for writer, names in enumerate(files[first : first + ranks.size]):
                for name in names:
                    share = tensors[name]
                    whole = _gather(share, dtype if share.trained else share.values.dtype, writer, ranks)
                    if whole is not None:
                        own[name] = whole
            if own:
                number = f"-{first + ranks.rank + 1:05d}-of-{len(files):05d}" if len(files) > 1 else ""
                own = {name: tensor.contiguous() for name, tensor in rename(own).items()}
                file = f"{stem}{number}.safetensors"
                saving.append(threads.submit(save_tensors, own, folder / file))
                written |= dict.fromkeys(own, file)
        for save in saving:
            save.result()
    return written


def save_tensors(tensors: Tensors, path: Path) -> None:
    """Like safetensors' `save_file`, but the file's mode follows the umask, and a full disk raises ENOSPC."""
    path.touch()
    # `save_file` makes files that only their owner can read, so note the mode that a new file would have.
    mode = path.stat().st_mode
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError:
        # This error does not carry the system's error number, so look at the disk.
        size = sum(tensor.nbytes for tensor in tensors.values())
        if shutil.disk_usage(path.parent).free < size + FILE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from None
        raise
    path.chmod(mode)


def read_tensors(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors are mapped from their files, so only what is used of them is read."""
    for path in sorted(folder.glob(f"{stem}*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


def placed_like(whole: Tensor, weight: Tensor) -> Tensor:
    """A copy of `whole` on the weight's device, or of this rank's share of it."""
    if isinstance(weight, DTensor) and whole.ndim:
        return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).clone()
    return whole.to(weight.device, copy=True)


def _split(
    tensors: dict[str, Share], itemsize: int, most: float, together: Mapping[str, str]
) -> list[list[str]]:
    groups = defaultdict(list)
    for name in tensors:
        groups[together.get(name, name)].append(name)
    files: list[list[str]] = [[]]
    size = 0
    for names in groups.values():
        more = sum(tensors[name].shape.numel() for name in names) * itemsize
        if files[-1] and size + more > most:
            files.append([])
            size = 0
        files[-1] += names
        size += more
    return files


def _gather(share: Share, dtype: torch.dtype, writer: int, ranks: Ranks) -> Tensor | None:
    """The whole tensor on the rank `writer`, and None on the others."""
    if ranks.files is None or not share.sharded:
        return _to_host(share.values, dtype) if ranks.rank == writer else None
    own = _to_host(share.values, dtype)
    if ranks.rank != writer:
        ranks.files.send(own, writer)
        return None
    parts = (own.flatten() if r == writer else ranks.files.receive(r).view(dtype) for r in range(ranks.size))
    return torch.cat(list(parts)).view(share.shape)


def _to_host(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast on the device, in chunks. `tensor.to("cpu", dtype)` would send float32 and leave the cast to the host."""
    if tensor.is_cpu:
        return tensor.to(dtype)
    host = torch.empty(tensor.shape, dtype=dtype)
    for part, target in zip(tensor.flatten().split(COPY_CHUNK), host.view(-1).split(COPY_CHUNK), strict=True):
        target.copy_(part.to(dtype))
    return host
