"""Child processes that end with the trainer, even if it is killed."""

import os
import re
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from buffer.console import python_path

GRACE_SECONDS = 8
LOG_BYTES = 2**24

# The shell becomes the command, and leaves behind a watcher that reads a pipe from the trainer.
# The pipe closes however the trainer ends, and the watcher then stops the whole process group.
_TETHER = f"""
exec 3<&0 0</dev/null
(
  trap '' TERM
  read -r _ <&3
  kill -TERM 0; kill -CONT 0
  n=0; while kill -0 $$ && [ $n -lt {GRACE_SECONDS * 10} ]; do sleep 0.1; n=$((n + 1)); done
  kill -KILL 0
) >/dev/null 2>&1 &
exec 3<&-
exec "$@"
"""


# A vLLM server that inherited these would take itself for one of the trainer's ranks.
_FROM_TORCHRUN = re.compile(r"(\w+_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_\w+")


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def python_environment(threads: int) -> dict[str, str]:
    """For a child that runs one of our modules."""
    return {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        "PYTHONPATH": python_path(),
        "PYTHONUNBUFFERED": "1",
    }


class Restarts:
    """Allows `most` restarts with no step in between."""

    def __init__(self, most: int, current_step: Callable[[], int]) -> None:
        self._most, self._current_step = most, current_step
        self._count, self._step = 0, current_step()

    def allow(self) -> bool:
        self._count = self._count + 1 if self._step == self._current_step() else 1
        self._step = self._current_step()
        return self._count <= self._most


class Child:
    """It has a session of its own, so Ctrl-C reaches the trainer alone."""

    def __init__(
        self, command: Sequence[str], log: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self.log = log
        log.parent.mkdir(exist_ok=True)
        with log.open("ab" if log.exists() and log.stat().st_size < LOG_BYTES else "wb") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _TETHER, "sh", *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={k: v for k, v in os.environ.items() if not _FROM_TORCHRUN.fullmatch(k)}
                | dict(environment or {}),
                start_new_session=True,
            )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def last_words(self) -> str:
        """The error that it printed, or else how it ended and its last lines."""
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - 8000))
            text = "\n" + file.read().decode(errors="replace").strip()
        code = self.exit_code or 0
        if code > 0 and "\nerror: " in text:
            return text.rpartition("\nerror: ")[2]
        if code < 0:
            return f"It was killed by {signal.Signals(-code).name}."
        return f"It exited with code {code}. " + "\n".join(text.splitlines()[-15:])

    async def stop(self, grace: float = GRACE_SECONDS) -> None:
        """Ask it to end, then kill it and all that it started."""
        if self._process.stdin is None or self._process.stdin.closed:
            return
        with anyio.move_on_after(grace, shield=True):
            if grace and self.exit_code is None:
                self._process.terminate()
                self._process.send_signal(signal.SIGCONT)
            while self.exit_code is None:
                await anyio.sleep(0.02)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.stdin.close()
        self._process.wait()
