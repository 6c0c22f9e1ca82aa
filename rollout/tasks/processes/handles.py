"""The worker's handles on a zygote and on a task's process."""

import asyncio
import math
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio
import msgspec
import psutil

from buffer.errors import ConfigError, SaltstreamError
from buffer.waiting import in_background, reminding
from rollout.errors import EpisodeError, Interrupted
from rollout.tasks.processes.channel import Answerer, Call, Channel
from rollout.tasks.processes.protocol import (
    PULSE_SECONDS,
    Notice,
    Question,
    Report,
    Retire,
    Setup,
    Stuck,
    Warn,
)
from rollout.tasks.processes.zygote import EXIT_SECONDS
from rollout.variables import python_path

# A silent process is killed this long after env.timeout_s, so that a call's own timeout comes first if it can.
GRACE_SECONDS = 2.0


class Child:
    """Our ends of a process's two sockets: one for its work, and one for reports on it."""

    def __init__(self) -> None:
        (self.connection, theirs), (self._status, their_status) = socket.socketpair(), socket.socketpair()
        self.their_ends = [theirs, their_status]
        self.pid = 0
        self._unread = b""
        self.connection.setblocking(False)
        self._status.setblocking(False)

    def handed_over(self) -> None:
        for end in self.their_ends:
            end.close()

    async def report(self) -> Report | None:
        """The next one, or None if both the process and its parent have gone."""
        while b"\n" not in self._unread:
            await anyio.wait_readable(self._status)
            if not (data := self._status.recv(2**16)):
                return None
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        report = msgspec.json.decode(line, type=Report)
        self.pid = self.pid or report.pid
        return report

    def close(self) -> None:
        self.connection.close()
        self._status.close()


def _how_it_ended(report: Report | None) -> str:
    if report is None or (code := report.exit_code) is None:
        return "ended with the process that had started it"
    return f"was killed by {signal.Signals(-code).name}" if -32 < code < 0 else f"exited with code {code}"


class Zygote:
    def __init__(self) -> None:
        self.why_not_forkable = ""
        self.has_plain_rewards = False
        self._importing = True
        self._child = Child()
        descriptors = [end.fileno() for end in self._child.their_ends]
        self._reaper = subprocess.Popen(
            [sys.executable, "-u", "-m", "rollout.tasks.processes.zygote", *map(str, descriptors)],
            stdin=subprocess.PIPE,
            pass_fds=descriptors,
            env=os.environ | {"PYTHONPATH": python_path(same_python=True)},
            start_new_session=True,  # so that a signal to the worker's process group leaves it alive to clean up
        )
        self._child.handed_over()

    @property
    def alive(self) -> bool:
        return self._reaper.poll() is None

    async def import_task(self, setup: Setup) -> None:
        with reminding("Waiting for the task to be imported"):
            with suppress(ConnectionError):  # then it has died, and its report says how
                line = msgspec.json.encode(setup) + b"\n"
                await asyncio.get_running_loop().sock_sendall(self._child.connection, line)
            await self._child.report()  # the first has only its pid
            report = await self._child.report()
        self._importing = False
        if report is None or report.exit_code is not None:
            raise ConfigError(
                f"The process that imports the task {_how_it_ended(report)}. Correct the task's code."
            )
        if report.import_error:
            raise ConfigError(report.import_error)
        self.why_not_forkable, self.has_plain_rewards = report.why_not_forkable, report.has_plain_rewards

    async def fork(self) -> Child:
        """Raises OSError if the system refuses. A zygote that cannot fork serves by itself, so ask that only once."""
        if self.why_not_forkable:
            return self._child
        child = Child()
        with suppress(ConnectionError):  # if the zygote has died, the child appears to end at once
            socket.send_fds(self._child.connection, [b"+"], [end.fileno() for end in child.their_ends])
        child.handed_over()
        if (report := await child.report()) and report.cannot_fork:
            child.close()
            raise OSError(report.cannot_fork)
        return child

    async def close(self) -> None:
        """Returns once every process under it has ended."""
        assert self._reaper.stdin is not None
        if self._importing and self._child.pid and self.alive:  # it would not notice that we have gone
            with suppress(OSError):
                os.kill(self._child.pid, signal.SIGKILL)
        self._child.close()
        self._reaper.stdin.close()
        with anyio.move_on_after(EXIT_SECONDS + 3, shield=True):
            while self.alive:
                await anyio.sleep(0.01)


class Process:
    """It can be asked questions at once. They are sent when it has been forked."""

    def __init__(self, changed: Callable[[], None], warn: Callable[[str], None]) -> None:
        self.groups: Counter[str] = Counter()  # the open calls of each
        self.most_groups: float = math.inf  # that it may play at once
        self.scoring = False  # it is lent to one call of a reward function
        self.retired = False  # it is given no new groups, and is killed when it has none left
        self.dead = False
        self._left_running: set[str] = set()  # groups with a call that could not be stopped
        self._changed = changed
        self._warn = warn
        self._channel = Channel(notice=self._take_notice)
        self._process: psutil.Process | None = None

    def ask(self, group: str, question: Question, answer_back: Answerer | None = None) -> Call:
        def ended(_reply: object) -> None:
            self.groups -= Counter([group])
            self._settle()

        call = self._channel.ask(question, answer_back=answer_back)
        self.groups[group] += 1
        call.reply.add_done_callback(ended)
        return call

    def is_computing(self) -> bool:
        """Whether it is starting, or has a thread that is on a core or waiting for one."""
        with suppress(psutil.Error):
            return self._process is None or any(
                psutil.Process(thread.id).status() == psutil.STATUS_RUNNING
                for thread in self._process.threads()
            )
        return False

    async def run(self, child: Child, timeout_s: float) -> None:
        """Returns when the process has ended, with all that it started."""
        try:
            with suppress(psutil.Error):
                self._process = psutil.Process(child.pid) if child.pid else None
                if self.dead and self._process:
                    self._process.kill()
            jobs = partial(self._channel.run, child.connection), partial(self._kill_if_silent, timeout_s)
            async with in_background(*jobs):
                report = await child.report()
            self.end(_how_it_ended(report), its_fault=report is not None)
        finally:
            child.close()

    def end(self, how: str, *, its_fault: bool = True) -> None:
        """Kill it, and fail its calls. Only a group that had the process to itself can be blamed."""
        if self.dead:
            return
        self.dead = self.retired = True
        if self._process:
            with suppress(psutil.Error):
                self._process.kill()
        error: Callable[[], SaltstreamError] = partial(
            Interrupted, f"A process of the task, which other prompts may have shared, {how}"
        )
        if its_fault and len(self._left_running.union(self.groups)) == 1:
            error = partial(EpisodeError, f"The task's process {how}")
        self._channel.fail_calls(error)

    async def _kill_if_silent(self, timeout_s: float) -> None:
        """Silence is counted in ticks and not by the clock, so that a pause of the worker is not held against it."""
        heard, silent_seconds = 0, 0.0
        while silent_seconds <= timeout_s + GRACE_SECONDS:
            await anyio.sleep(PULSE_SECONDS)
            is_silent = self.groups and heard == self._channel.heard
            heard, silent_seconds = self._channel.heard, silent_seconds + PULSE_SECONDS if is_silent else 0.0
        self.end(f"held the GIL for longer than env.timeout_s = {timeout_s:g}, and was killed")

    def _take_notice(self, notice: Notice) -> None:
        match notice:
            case Retire(group):
                self._left_running |= {group} - {""}
                self.retired = True
                self._settle()
            case Stuck(error):
                self.end(f"was killed. {error}")
            case Warn(text):
                self._warn(text)

    def _settle(self) -> None:
        if self.retired and not self.groups:
            self.end("was replaced")
        self._changed()
