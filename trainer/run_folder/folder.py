"""The run folder: one trainer owns it, and everything appears in it whole or not at all.

Each trainer builds files in a staging folder of its own and renames them into place. It deletes by
renaming into that folder too. A trainer that takes over from a frozen one replaces that one's staging
folder with a plain file. If the frozen trainer wakes up, all its writes and deletions therefore fail.
"""

import fcntl
import logging
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from buffer.errors import ConfigError, Replaced, SaltstreamError, first_error, is_disk_full
from buffer.text import printable

log = logging.getLogger(__name__)

# A trainer creates this file when it starts, and removes it if all goes well. If it fails, it puts its error there.
_LAST_ERROR = ".staging/last-error"


class WriteFailed(SaltstreamError):
    def __init__(self, path: Path | str, error: Exception) -> None:
        self.problem = f"Cannot write {path}: {getattr(error, 'strerror', None) or error}. Correct that"
        if is_disk_full(error):
            self.problem = f"The disk is full, so {path} was not written. Free some space"
        super().__init__(
            f"{self.problem}, then run the same command. A run resumes from its last checkpoint."
        )


def sync_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _locked(path: Path) -> Iterator[bool]:
    """Yields whether the lock was free. The system releases it when its holder dies."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)  # NFS gives this lock only to a writer
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            free = True
        except BlockingIOError:
            free = False
        yield free
    finally:
        os.close(descriptor)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.home = f"{socket.gethostname()}:{path}"
        self._stage = path / ".staging" / f"pid{os.getpid()}-{secrets.token_hex(3)}"

    @contextmanager
    def owned(self, lease_s: float) -> Iterator[None]:
        """Take the folder from a dead or frozen trainer. A live one is never displaced."""
        with ExitStack() as stack:
            try:
                self._stage.parent.mkdir(parents=True, exist_ok=True)
                with _locked(self._stage.parent / "lock") as free:
                    if not free:
                        raise ConfigError(
                            f"Another trainer is starting in {self.path}. Stop it, or set run.dir."
                        )
                    # This comes first, because the files that dead trainers left may be what fills the disk.
                    self._clear_dead()
                    self._stage.mkdir()
                    stack.callback(shutil.rmtree, self._stage, ignore_errors=True)
                    stack.enter_context(_locked(self._stage / "alive"))
                    for other in self._stage.parent.iterdir():
                        if other.is_dir() and other != self._stage:
                            self._displace(other, lease_s)
                    (self.path / _LAST_ERROR).write_bytes(b"")
            except OSError as error:
                if is_disk_full(error):
                    raise WriteFailed(self.path, error) from None
                raise ConfigError(
                    f"Cannot write to {self.path}: {error.strerror}. Correct that, or set run.dir."
                ) from None
            done = threading.Event()
            stack.callback(done.set)
            threading.Thread(target=self._show_life, args=(done, lease_s / 5), daemon=True).start()
            with self._noting_failure():
                yield

    @contextmanager
    def creating(self, destination: Path, *, durable: bool = False) -> Iterator[Path]:
        """Yields a path to build a file or folder at. It replaces `destination` once it is complete."""
        staged = self._stage / secrets.token_hex(6)
        try:
            with self.writing(destination):
                yield staged
                if durable:
                    for path in (*staged.rglob("*"), staged):
                        sync_to_disk(path)
                if destination.is_dir():
                    self.discard(destination)
                destination.parent.mkdir(exist_ok=True)
                staged.rename(destination)
                sync_to_disk(destination.parent)
        finally:
            self._remove(staged)

    def write_text(self, name: str, text: str, mode: int = 0o666) -> None:
        with self.creating(self.path / name, durable=True) as staged:
            staged.touch(mode)
            staged.write_text(text, encoding="utf-8")

    def discard(self, path: Path) -> None:
        with self.writing(path):
            self._remove(path.rename(self._stage / secrets.token_hex(6)))

    def discard_any(self, *names: str) -> None:
        """Delete those of the named files and folders that exist."""
        for name in names:
            if (self.path / name).exists():
                self.discard(self.path / name)

    @contextmanager
    def writing(self, path: Path | str) -> Iterator[None]:
        """Explain a failure to write `path`."""
        try:
            yield
        except (OSError, SafetensorError) as error:
            self.check_owner()
            raise WriteFailed(path, error) from None

    def has_live_trainer(self, lease_s: float) -> bool:
        """Whether a trainer has shown a sign of life within `lease_s`. This works without owning the folder."""
        with suppress(OSError):
            return any(
                time.time() - sign.stat().st_mtime < lease_s for sign in self._stage.parent.glob("*/alive")
            )
        return False

    def trainers_alive(self) -> list[bool]:
        """For each trainer's staging folder, whether its process still exists. A killed trainer leaves its folder."""
        alive = []
        for lock in self._stage.parent.glob("*/alive"):
            with suppress(FileNotFoundError), lock.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    alive.append(False)
                except BlockingIOError:
                    alive.append(True)
        return alive

    def last_error(self) -> str | None:
        """The error of the last trainer. It is None if that ended well, and empty if it runs or was killed."""
        try:
            return (self.path / _LAST_ERROR).read_text(encoding="utf-8", errors="replace").strip()
        except FileNotFoundError:
            return None

    def check_owner(self) -> None:
        """Raise `Replaced` if another trainer has taken the folder from this one."""
        if self._stage.is_file():
            raise Replaced

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """Record how this trainer ended, for the status command. A trainer that was replaced cannot write that."""
        try:
            yield
        except Exception as caught:
            error = first_error(caught)
            with suppress(SaltstreamError):
                text = str(error) if isinstance(error, SaltstreamError) else repr(error)
                self.write_text(_LAST_ERROR, printable(text))
            raise
        with suppress(SaltstreamError):
            self.discard(self.path / _LAST_ERROR)

    def _clear_dead(self) -> None:
        for other in filter(Path.is_dir, self._stage.parent.iterdir()):
            with suppress(FileNotFoundError), _locked(other / "alive") as dead:
                if dead:
                    self._remove(other)

    def _displace(self, other: Path, lease_s: float) -> None:
        """Replace a frozen trainer's staging folder with a plain file, so that it can write nothing more."""
        with suppress(FileNotFoundError):
            self._watch(other, lease_s)
            moved = other.rename(self._stage / other.name)
            other.touch()
            self._remove(moved)

    def _watch(self, other: Path, lease_s: float) -> None:
        """Return only if the trainer staging in `other` gives no sign of life for a whole lease."""
        first, deadline = (other / "alive").stat().st_mtime_ns, time.monotonic() + lease_s
        process = other.name.partition("-")[0].replace("pid", "pid ")
        while time.monotonic() < deadline:
            time.sleep(0.05)
            if (other / "alive").stat().st_mtime_ns != first:
                raise ConfigError(f"{self.path} has a live trainer ({process}). Stop it, or set run.name.")
        log.warning(f"Taking over from a trainer ({process}) that has been frozen for {lease_s:g} s")

    def _show_life(self, done: threading.Event, interval: float) -> None:
        while not done.wait(min(interval, 0.2)):
            with suppress(OSError):
                os.utime(self._stage / "alive")

    @staticmethod
    def _remove(path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()
