"""Reads the `<file>.delta` files in a store of format 1, which runs of that release left behind.

A delta is the exclusive or of a file with its previous version, compressed with Zstandard.
"""

from pathlib import Path

import numpy as np
import zstandard

BLOCK = 2**22


def apply_delta(delta: Path, file: Path) -> None:
    """Raises ValueError if the delta is malformed. Only a checksum shows that the result is right."""
    data = np.memmap(file, np.uint8, "r+")
    with delta.open("rb") as compressed:
        changes = zstandard.ZstdDecompressor().stream_reader(compressed)
        try:
            for start in range(0, len(data), BLOCK):
                data[start : start + BLOCK] ^= np.frombuffer(changes.read(BLOCK), np.uint8)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
