"""Lossless deltas between two files of one size: their exclusive or, compressed with Zstandard.

A small update changes few bfloat16 weights, so nearly all of the exclusive or is zero.
"""

from pathlib import Path

import numpy as np
import zstandard

BLOCK = 2**22


def _xor(first: bytes, second: bytes) -> memoryview:
    if len(first) != len(second):
        raise ValueError("a delta does not fit the file that it is for")
    return (np.frombuffer(first, np.uint8) ^ np.frombuffer(second, np.uint8)).data


def write_delta(old: Path, new: Path, delta: Path) -> None:
    with old.open("rb") as before, new.open("rb") as after, delta.open("wb") as file:  # noqa: SIM117
        with zstandard.ZstdCompressor(level=1).stream_writer(file) as output:
            while block := before.read(BLOCK):
                output.write(_xor(block, after.read(BLOCK)))


def apply_delta(old: Path, delta: Path, new: Path) -> None:
    """Raises ValueError if the delta is malformed. Only a checksum shows that the result is right."""
    with old.open("rb") as before, delta.open("rb") as file, new.open("wb") as after:
        changes = zstandard.ZstdDecompressor().stream_reader(file)
        try:
            while block := before.read(BLOCK):
                after.write(_xor(block, changes.read(len(block))))
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
