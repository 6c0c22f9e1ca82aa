"""Keeps a child process running: restarts it when it dies, and kills it when it freezes.

Children end with the trainer, even if the trainer is killed.
"""

import json
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio

from buffer.waiting import in_background
from rollout.cli import ERROR_FILE
from rollout.variables import OWN_VARIABLES, own_variable, python_path
from trainer.launch.child_log import ChildLog
from trainer.run_folder.folder import RunFolder

log = logging.getLogger(__name__)

GRACE_SECONDS = 8
# How long to wait for the end of a dead child's output. A program that it started may be holding the pipe open.
OUTPUT_SECONDS = 3

# The shell becomes the command, and leaves behind a watcher that reads a pipe from the trainer.
# The pipe closes however the trainer ends, and the watcher then stops the whole process group.
_WRAPPER = f"""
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
        listener.bind(("", 0))  # so that it is free on every interface
        return int(listener.getsockname()[1])


def python_environment(threads: int) -> dict[str, str]:
    """The variables to add for a child that runs one of our modules."""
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


@dataclass(frozen=True)
class Exit:
    code: int  # negative for a signal
    reason: str
    permanent: bool = False  # the child says that starting it again would not help


class Service:
    """A program to supervise. Subclasses say how to tell that it has frozen, and whether to start it again."""

    name: str
    command: list[str]
    log: Path
    environment: Mapping[str, str] = {}
    start_after: anyio.Event | None = None
    frozen_grace: float = 0  # seconds that a frozen one gets to clean up

    async def before_start(self) -> None:
        if self.start_after:
            await self.start_after.wait()

    async def until_frozen(self) -> None:
        raise NotImplementedError

    def should_restart(self, ended: Exit) -> bool:
        """Whether to start the program again. To end the whole run, raise an error."""
        raise NotImplementedError


async def supervise(service: Service, folder: RunFolder) -> None:
    async def kill_when_frozen() -> None:
        await service.until_frozen()
        log.warning(f"{service.name} has stopped responding. Killing it")
        await child.stop(service.frozen_grace)

    while True:
        await service.before_start()
        with folder.writing(service.log):
            child = _Child(service)
        try:
            async with in_background(kill_when_frozen):
                while child.exit_code is None:
                    await anyio.sleep(0.05)
        finally:
            await child.stop()
        if not service.should_restart(child.how_it_ended()):
            return


class _Child:
    """A running program. It has a session of its own, so Ctrl-C reaches only the trainer."""

    def __init__(self, service: Service) -> None:
        path = service.log
        self._error_file = path.with_suffix(f".{secrets.token_hex(3)}.error")
        inherited = {name: value for name, value in os.environ.items() if not _FROM_TORCHRUN.fullmatch(name)}
        inherited |= {name: own_variable(name) for name in OWN_VARIABLES if own_variable(name)}
        self._log = ChildLog(path)
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WRAPPER, "sh", *service.command],
                stdin=subprocess.PIPE,
                stdout=self._log.writer,
                stderr=subprocess.STDOUT,
                # The child holds the pipe's reading end too. If the trainer is killed, the child can then still
                # print while it cleans up, without a broken pipe.
                pass_fds=[self._log.reader],
                env={**inherited, **service.environment, ERROR_FILE: str(self._error_file)},
                start_new_session=True,
            )
        finally:
            os.close(self._log.writer)

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def how_it_ended(self) -> Exit:
        """The reason is the error that it reported, or else its signal, or the end of its output."""
        code = self.exit_code or 0
        with suppress(OSError, ValueError):
            reported = json.loads(self._error_file.read_text())
            self._error_file.unlink()
            return Exit(code, *reported)
        if code < 0:
            return Exit(code, f"It was killed by {signal.Signals(-code).name}.")
        last_lines = self._log.tail.decode(errors="replace").strip().splitlines()[-15:]
        return Exit(code, "\n".join([f"It exited with code {code}.", *last_lines]))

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
        with anyio.move_on_after(OUTPUT_SECONDS, shield=True):
            while not self._log.ended.is_set():
                await anyio.sleep(0.01)
