"""A patch holds the bfloat16 weights that an update changed, and a sample of the result for engines to read back.

Both parts are lists of values at positions in the checkpoint's tensors. Each rank of the trainer writes one file,
for its own share of the weights.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
import zstandard
from msgspec import Struct
from numpy.typing import NDArray

from rollout.model.weights.files import weight_files

PREFIX = "patch-"


class Sparse(NamedTuple):
    """Some of a tensor's values."""

    # The positions are in the flattened tensor, in ascending order.
    positions: NDArray[np.int64]
    # The values are float32, or the bits of bfloat16 as int16, since NumPy has no bfloat16.
    values: NDArray[Any]


Named = tuple[str, Sparse]


class Packed(Struct, array_like=True):
    """One rank's share of a tensor's values, as the file holds them."""

    name: str
    gap_bytes: Literal[1, 2, 4, 8]
    # The positions 3, 4 and 9 are stored as the gaps 3, 1 and 5, and compressed with Zstandard.
    gaps: bytes
    values: bytes

    def unpack(self) -> Named:
        positions = np.frombuffer(zstandard.decompress(self.gaps), f"<u{self.gap_bytes}").astype(np.int64)
        # The copy is needed because torch wants an array that can be written to.
        values = np.frombuffer(self.values, "<i2").copy()
        return self.name, Sparse(positions.cumsum(out=positions), values)


class _Patch(Struct):
    changes: list[Packed]
    sample: list[Packed]


class PatchWriter:
    """Compresses each tensor as it is added, from any thread, so that few positions are in memory at once."""

    def __init__(self) -> None:
        self._patch = _Patch([], [])

    def add(self, part: Literal["changes", "sample"], tensors: Iterable[Named]) -> None:
        for name, (positions, values) in tensors:
            gaps = positions.copy()
            gaps[1:] -= positions[:-1]
            gaps = gaps.astype(np.min_scalar_type(gaps.max()))
            size: Any = gaps.itemsize
            getattr(self._patch, part).append(
                Packed(name, size, zstandard.compress(gaps.data, 1), values.tobytes())
            )

    def write(self, folder: Path, rank: int = 0) -> None:
        (folder / f"{PREFIX}{rank:05d}.msgpack").write_bytes(msgspec.msgpack.encode(self._patch))


def patch_files(folder: Path | str) -> list[Path]:
    return sorted(Path(folder).glob(f"{PREFIX}*"))


def read_patch(folder: Path | str, part: Literal["changes", "sample"]) -> Iterator[Named]:
    """The tensors in one part of a patch. A name comes once for each rank that had a share of that tensor."""
    return (packed.unpack() for share in read_shares(folder, part) for packed in share)


def read_shares(folder: Path | str, part: Literal["changes", "sample"]) -> Iterator[list[Packed]]:
    """The tensors in each rank's file. A file is read only when the iteration reaches it."""
    if not (files := patch_files(folder)):
        raise FileNotFoundError(f"{folder} has no patch")
    for file in files:
        yield getattr(msgspec.msgpack.decode(file.read_bytes(), type=_Patch), part)


def apply_to_files(patch: Path | str, model: Path) -> None:
    """Change the safetensors files in the folder `model` in place."""
    tensors = {}
    for file in weight_files(model):
        data = np.memmap(file, np.uint8, "r+")
        # A safetensors file has its header's length in 8 bytes, then the header, and then the data.
        start = 8 + int.from_bytes(data[:8].tobytes(), "little")
        for name, entry in json.loads(data[8:start].tobytes()).items():
            if entry.get("dtype") == "BF16":
                first, end = entry["data_offsets"]
                tensors[name] = data[start + first : start + end].view("<i2")
    for name, (positions, values) in read_patch(patch, "changes"):
        tensors[name][positions] = values
