"""The worker's handles on a zygote and on a host."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import anyio
import msgspec
import psutil

from buffer.errors import ConfigError
from buffer.waiting import Reminder
from rollout.errors import EpisodeError, Interrupted
from rollout.settings import EnvSettings
from rollout.tasks.processes.host import ERRORS, LONGEST_LINE
from rollout.tasks.registry import TaskForm
from rollout.variables import python_path


def _how_it_ended(code: int) -> str:
    return f"was killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with code {code}"


class Zygote:
    def __init__(self, settings: EnvSettings, workdir: str) -> None:
        self.forms: dict[str, TaskForm] = {}
        self.why_not_forkable = ""
        self._setup = {
            "settings": msgspec.to_builtins(settings),
            "workdir": workdir,
            "path": list(map(str, sys.path)),
        }
        self.control, theirs = socket.socketpair()
        with theirs:
            self._reaper = subprocess.Popen(
                [sys.executable, "-u", "-m", "rollout.tasks.processes.zygote", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": python_path(same_python=True)},
                start_new_session=True,  # so that whatever kills the worker's group leaves it to clean up
            )
        self.control.setblocking(False)

    async def load(self) -> None:
        """Wait for it to import the task."""
        line, remind = b"", Reminder()
        with suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(
                self.control, json.dumps(self._setup).encode() + b"\n"
            )
            while not (line.strip() and line.endswith(b"\n")):
                remind("Waiting for the task to be imported")
                with anyio.move_on_after(1):
                    await anyio.wait_readable(self.control)
                    if not (waiting := self.control.recv(2**16, socket.MSG_PEEK)):
                        break
                    line += self.control.recv(
                        waiting.find(b"\n") + 1 or len(waiting)
                    )  # later lines are a host's
        answer: dict[str, Any] = (
            json.loads(line) if line.strip() and line.endswith(b"\n") else {"exit_code": 1}
        )
        if "forms" not in answer:
            raise ConfigError(
                answer.get("error")
                or f"The process that imports the task {_how_it_ended(answer['exit_code'])}. Correct the task's code."
            )
        self.forms = msgspec.convert(answer["forms"], dict[str, TaskForm])
        self.why_not_forkable = answer["why_not_forkable"]

    async def new_host(self) -> socket.socket:
        """A zygote that cannot fork is the host itself, and can be asked only once."""
        if self.why_not_forkable:
            return self.control
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):  # if it has died, the host appears to end at once
            while True:
                with suppress(BlockingIOError):
                    socket.send_fds(self.control, [b"+"], [theirs.fileno()])
                    break
                await anyio.sleep(0.005)
        return ours

    @property
    def alive(self) -> bool:
        return self._reaper.poll() is None

    async def close(self) -> None:
        """Returns once every process under it has ended."""
        assert self._reaper.stdin is not None
        self.control.close()
        self._reaper.stdin.close()
        with anyio.move_on_after(5, shield=True):
            while self.alive:
                await anyio.sleep(0.01)


class Host:
    """Calls can be made at once. They are sent when the process has started."""

    def __init__(self, changed: Callable[["Host", dict[str, Any]], None]) -> None:
        self.episodes: dict[int, str] = {}  # the group of each one that is open
        self.groups: Counter[str] = Counter()  # their open episodes
        self.retired = False  # it takes no new groups, and is killed when its episodes have ended
        self.isolating = False  # its reward call is suspected of a crash, so no other may join it
        self.answered = False  # the last call that was sent to it
        self.silent_seconds = 0.0
        self.stalled_at = 0.0  # when it last answered after holding the GIL for long
        self._changed = changed
        self._answers: dict[tuple[int, str], asyncio.Future[Any]] = {}
        self._unsent: list[bytes] = []
        self._writer: asyncio.StreamWriter | None = None
        self._process: psutil.Process | None = None
        self._death: str | None = None  # how it ended, or why it was killed
        self._blamed: str | None = None  # the group that must have caused that

    @property
    def started(self) -> bool:
        return self._process is not None

    @property
    def has_ended(self) -> bool:
        return self._death is not None

    def is_computing(self) -> bool:
        """Whether it is on a core, waiting for one, or about to be free, as opposed to sleeping or doing I/O."""
        if self._process is None or (self.answered and len(self.episodes) == 1):
            return True
        with suppress(OSError):  # a thread's state follows its name, which is in brackets
            threads = f"/proc/{self._process.pid}/task"
            states = (
                Path(threads, name, "stat").read_bytes().rpartition(b") ")[2] for name in os.listdir(threads)
            )
            return any(state.startswith(b"R") for state in states)
        return False

    def send(self, episode: int, method: str, *arguments: object) -> None:
        line = json.dumps([episode, method, arguments]).encode() + b"\n"
        if self._writer is None:
            self._unsent.append(line)
        elif self._death is None:
            self._writer.write(line)

    async def call(self, episode: int, group: str, method: str, *arguments: object) -> Any:
        answer = None
        if self._death is None:
            self.send(episode, method, *arguments)
            self.answered = False
            self._answers[episode, method] = future = asyncio.get_running_loop().create_future()
            began = time.monotonic()
            try:
                answer = await future
            finally:
                del self._answers[episode, method]
        if answer is None:
            if self._blamed == group:
                raise EpisodeError(f"The task's process {self._death}")
            raise Interrupted(f"A process that several prompts shared {self._death}")
        if "error" not in answer:
            return answer["result"]
        if answer["kind"] == "TimedOut" and self.stalled_at > began and len(self.groups) > 1:
            raise Interrupted(f"Some prompt's code held the GIL, and {answer['error']}")
        raise ERRORS[answer["kind"]](answer["error"])

    def kill(self, why: str, *, blame: bool = True) -> None:
        self._die(why, blame=blame)
        if self._process:
            with suppress(psutil.Error):
                self._process.kill()

    async def listen(self, connection: socket.socket) -> None:
        """Returns when the process has ended, and all that it started."""
        reader, self._writer = await asyncio.open_unix_connection(sock=connection, limit=LONGEST_LINE)
        try:
            self._writer.writelines(self._unsent)
            with suppress(OSError):
                async for line in reader:
                    with suppress(ValueError):  # an empty line, or one that a crash cut short
                        self._receive(json.loads(line))
        finally:
            self._writer.transport.abort()
            self._die("ended with the process that had started it", blame=False)

    def _receive(self, message: dict[str, Any]) -> None:
        if self.silent_seconds > 1:
            self.stalled_at = time.monotonic()
        self.silent_seconds = 0.0
        if "pid" in message:
            with suppress(psutil.Error):
                self._process = psutil.Process(message["pid"])
                if self._death:
                    self._process.kill()
        elif "exit_code" in message:
            self._die(_how_it_ended(message["exit_code"]))
        elif message:
            future = self._answers.get((message.get("episode", -1), message.get("method", "")))
            if future and not future.done():
                future.set_result(message)
                self.answered = True
            self._changed(self, message)

    def _die(self, how: str, *, blame: bool = True) -> None:
        if self._death is None:
            self._death, self.retired = how, True
            self._blamed = next(iter(self.groups)) if blame and len(self.groups) == 1 else None
        for future in self._answers.values():
            if not future.done():
                future.set_result(None)
