"""The program of a task's process: it plays the groups that the worker sends, and scores the replies that it sends.

The event loop runs on a second thread. That leaves the main thread to the work that needs signals: plain reward
functions, and the time limit on parsing a reply.
"""

import asyncio
import atexit
import gc
import io
import os
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from typing import Any, NoReturn

import anyio
import psutil

from buffer.messages import Trajectory
from buffer.text import printable
from rollout.chat.template import Chat
from rollout.engines.base import Completion, Request
from rollout.settings import WorkerSpec
from rollout.tasks.agent_apis.server import agent_server
from rollout.tasks.boundary import Callbacks, Job
from rollout.tasks.play import HURRIED_CLOSE_SECONDS, LocalPlayer
from rollout.tasks.processes.channel import Channel
from rollout.tasks.processes.guarded_calls import GuardedCaller, Shared
from rollout.tasks.processes.protocol import (
    PULSE_SECONDS,
    Generate,
    Play,
    Pulse,
    Question,
    Retire,
    Score,
    WaitOutOutage,
    Warn,
    from_json,
    to_json,
)
from rollout.tasks.registry import Tasks
from rollout.tasks.rewards import Verdict
from rollout.tasks.submission import Submission
from rollout.threads import MAIN_THREAD

LEAK_BYTES = 2**28  # a process retires once it has grown by this much, and has also doubled
STALL_SECONDS = 1.0  # a pulse that is this late shows that some call held the GIL
# The event loop waits this long for the GIL each time that a task's thread is computing. Python's default is 5 ms.
SWITCH_SECONDS = 0.001


class OpenLogs:
    """The files that the task opened for writing as it was imported. A process may be killed, so we flush them."""

    def __init__(self) -> None:
        self._files = [
            found for found in gc.get_objects() if type(found) in (io.TextIOWrapper, io.BufferedWriter)
        ]

    def flush(self) -> None:
        for file in self._files:
            with suppress(OSError, ValueError):
                file.flush()


class _Server:
    def __init__(self, spec: WorkerSpec, chat: Chat, tasks: Tasks, logs: OpenLogs, is_fork: bool) -> None:
        self._channel = Channel(answer=self._answer)
        self._shared = Shared(self._channel.send, is_fork)
        self._player = LocalPlayer(spec, chat, tasks, self._warn, partial(GuardedCaller, self._shared))
        self._logs = logs
        self._process, self._first_size = psutil.Process(), 0

    async def run(self, connection: socket.socket) -> NoReturn:
        try:
            async with agent_server(self._warn):
                self._pulse(time.monotonic())
                await self._channel.run(connection)
                # The worker has gone, which has cancelled the groups. Let them close their environments.
                with anyio.move_on_after(HURRIED_CLOSE_SECONDS):
                    while self._shared.groups:
                        await anyio.sleep(0.01)
        finally:
            exit_normally(self._logs)

    async def _answer(self, question: Question, number: int) -> Any:
        try:
            if isinstance(question, Play):
                return await self._play(question.job, number)
            assert isinstance(question, Score)
            return await self._score(question)
        finally:
            self._logs.flush()
            if self._has_leaked():
                self._channel.send(Retire())

    async def _play(self, job: Job, number: int) -> list[Trajectory]:
        async def ask(question: Question, kind: Any) -> Any:
            return await self._channel.ask(question, within=number).result(kind)

        async def generate(episode: int, request: Request) -> Any:
            return await ask(Generate.of(episode, request), Completion)

        async def wait_out_outage(error: str) -> Any:
            return await ask(WaitOutOutage(printable(error)), bool)

        async def score_elsewhere(shown: list[Submission], together: bool) -> Any:
            verdicts = await ask(Score(job.row, to_json(shown), together, job.images), str | None)
            return verdicts and from_json(verdicts, list[Verdict])

        self._shared.groups[job.group] += 1
        try:
            return await self._player.play(job, Callbacks(generate, wait_out_outage), score_elsewhere)
        finally:
            self._shared.groups -= Counter([job.group])

    async def _score(self, question: Score) -> str:
        shown = from_json(question.submissions, list[Submission])
        with closing(GuardedCaller(self._shared, self._player.spec.env.timeout_s, "", alone=True)) as caller:
            row = self._player.opened(question.row, question.images)
            return to_json(await self._player.score(row, shown, question.together, caller))

    def _has_leaked(self) -> bool:
        """Growth counts from the end of its first job, by when it has loaded whatever the task loads on first use."""
        size = self._process.memory_info().rss
        self._first_size = self._first_size or size
        return bool(size - self._first_size > max(self._first_size, LEAK_BYTES))

    def _pulse(self, due: float) -> None:
        now = time.monotonic()
        if now - due > STALL_SECONDS:
            self._shared.stalled_at = now
        if self._channel.answering:
            self._channel.send(Pulse())
        asyncio.get_running_loop().call_later(PULSE_SECONDS, self._pulse, now + PULSE_SECONDS)

    def _warn(self, text: str) -> None:
        self._channel.send(Warn(printable(text)))


def exit_normally(logs: OpenLogs) -> NoReturn:
    """Run the task's atexit functions, but do not wait for its threads."""
    atexit._run_exitfuncs()
    logs.flush()
    os._exit(0)


def serve(
    connection: socket.socket, spec: WorkerSpec, chat: Chat, tasks: Tasks, logs: OpenLogs, is_fork: bool
) -> NoReturn:
    sys.setswitchinterval(SWITCH_SECONDS)
    MAIN_THREAD.ident = threading.get_ident()
    running = _Server(spec, chat, tasks, logs, is_fork).run(connection)
    threading.Thread(target=asyncio.run, args=(running,), name="loop", daemon=True).start()
    while True:
        # A reward function's alarm may go off after it has returned.
        with suppress(BaseException):
            MAIN_THREAD.run()
