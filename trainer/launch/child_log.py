"""A child process's output, kept in a file of bounded size."""

import os
import threading
from contextlib import suppress
from pathlib import Path

LOG_BYTES = 2**24
TAIL_BYTES = 8000


class ChildLog:
    """Copies a pipe to `path`. When that is full it becomes `path.1`, in place of the one before."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(exist_ok=True)
        path.touch()
        self.reader, self.writer = os.pipe()
        self.tail = b""  # the end of the output, even if the disk had no room for it
        self.ended = threading.Event()  # every process has closed the pipe, and all has been copied
        self._path = path
        threading.Thread(target=self._copy, name=path.name, daemon=True).start()

    def _copy(self) -> None:
        with open(self.reader, "rb", buffering=0) as pipe:
            while data := pipe.read(2**16):
                self.tail = (self.tail + data)[-TAIL_BYTES:]
                with suppress(OSError):  # the child goes on, even if its output is lost
                    self._append(data)
        self.ended.set()

    def _append(self, data: bytes) -> None:
        if self._path.exists() and self._path.stat().st_size + len(data) > LOG_BYTES:
            self._path.replace(f"{self._path}.1")
        with self._path.open("ab") as file:
            file.write(data)
