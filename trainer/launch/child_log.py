"""A child process's output, kept in a file of bounded size."""

import os
import threading
from contextlib import suppress
from pathlib import Path

LOG_BYTES = 2**24
TAIL_BYTES = 8000


class ChildLog:
    """Copies a pipe to `path`. When that file is full, it replaces `path.1` and a new one is begun."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        path.touch()
        self.reader, self.writer = os.pipe()
        # The end of the output is kept in memory too, in case the disk has no room for it.
        self.tail = b""
        # This is set once every process has closed the pipe, and all of the output has been copied.
        self.ended = threading.Event()
        self._path = path
        threading.Thread(target=self._copy, name=path.name, daemon=True).start()

    def _copy(self) -> None:
        with open(self.reader, "rb", buffering=0) as pipe:
            while data := pipe.read(2**16):
                self.tail = (self.tail + data)[-TAIL_BYTES:]
                # The pipe is read even if the file cannot be written, or the child would block.
                with suppress(OSError):
                    self._append(data)
        self.ended.set()

    def _append(self, data: bytes) -> None:
        if self._path.exists() and self._path.stat().st_size + len(data) > LOG_BYTES:
            self._path.replace(f"{self._path}.1")
        with self._path.open("ab") as file:
            file.write(data)
