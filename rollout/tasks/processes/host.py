"""A process that makes calls into the task for the worker.

Its event loop runs on a second thread, which leaves the main thread free for reward functions. A request is
`[episode, method, arguments]`, and an episode has at most one that awaits an answer.
"""

import asyncio
import atexit
import ctypes
import dataclasses
import gc
import io
import json
import os
import signal
import socket
import subprocess
import threading
from array import array
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any, NoReturn

import anyio
import msgspec
import psutil

from buffer.errors import SaltstreamError
from rollout.chat.conversation import Reply
from rollout.chat.tool_calls import ParsedReply
from rollout.errors import EpisodeError, HeldUp, TaskRaised, TimedOut
from rollout.tasks.base import Environment
from rollout.tasks.registry import Tasks
from rollout.tasks.step import Submission
from rollout.tasks.user_code import CALLER, CallQueue, TaskCaller, format_error, is_async

ERRORS = {kind.__name__: kind for kind in (EpisodeError, HeldUp, TaskRaised, TimedOut)}
LONGEST_LINE = 2**28
PING_SECONDS = 0.5  # while calls are running. Silence tells the worker that one of them holds the GIL
LEAK_BYTES = 2**28  # a process is replaced once it has grown by this much, and has also doubled
STOP_SECONDS = 0.2  # for a call to end once it has been interrupted
NO_SIGNALS = (
    "The task tried to set an alarm with `signal` off the main thread, which fails. Only plain reward functions get a "
    "main thread: score in one of those, or turn the library's own timeout off (math-verify: parsing_timeout=None, "
    "timeout_seconds=None), since env.timeout_s covers it"
)

_FILES: list[Any] = []  # that the task opened for writing as it was imported


class _MainThread:
    def __init__(self) -> None:
        self.queue = CallQueue()
        self.in_use = asyncio.Lock()
        self.needed = False  # a reward function has tried to use `signal`


class _Caller(TaskCaller):
    """In a process of its own, a call can have the main thread, and can be stopped by force."""

    def __init__(self, timeout_s: float, group: str, main: _MainThread) -> None:
        super().__init__(timeout_s, group)
        self.children: list[subprocess.Popen[Any]] = []
        self.missed_signals = False  # its code tried to use `signal` off the main thread
        self.holds_main = False
        self._main = main

    async def score(self, name: str, function: Callable[[], Any]) -> Any:
        """The pool normally keeps the main thread free for this. If it is busy, or the episode's tools may have left
        state on their thread, the call runs on that thread. If it then tries to use `signal`, it is repeated."""
        main = self._main
        if is_async(function):
            return await self.call(name, function)
        if (self._thread or main.in_use.locked()) and not main.needed:
            try:
                result = await self.call(name, function)
                if not self.missed_signals:
                    return result
            except EpisodeError:
                if not self.missed_signals:
                    raise
            main.needed, self.missed_signals = True, False
        await main.in_use.acquire()
        self.holds_main = True
        try:
            return await self.call(name, function, on=main.queue)
        finally:
            if not self.running():  # or else `stop` deals with it
                self._leave_main()

    async def stop(self) -> bool:
        """Let a call that is still running use up its time, and then end it. False if it would not end."""
        with anyio.CancelScope(deadline=self.deadline):
            while self.running():
                await anyio.sleep(0.02)
        if self.running() or self.timed_out:
            for child in (child for child in self.children if child.returncode is None):
                with suppress(psutil.Error):
                    for process in [*psutil.Process(child.pid).children(recursive=True), child]:
                        process.kill()
        if thread := self.running():
            self.timed_out = True
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
            await anyio.sleep(STOP_SECONDS)
        if not self.running():
            self._leave_main()
        return not (self.running() or self.blocked_loop)

    def _leave_main(self) -> None:
        if self.holds_main:
            self.holds_main = False
            self._main.in_use.release()


def watch_user_code() -> None:
    """Note which episode starts each child process, and which tries to use `signal`. Call it before the import."""
    start, set_handler = subprocess.Popen.__init__, signal.signal

    @wraps(start)
    def noting_start(self: subprocess.Popen[Any], *args: Any, **options: Any) -> None:
        start(self, *args, **options)
        if isinstance(caller := CALLER.get(None), _Caller):
            caller.children = [*(child for child in caller.children if child.returncode is None), self]

    @wraps(set_handler)
    def noting_handler(*args: Any) -> Any:
        caller = CALLER.get(None)
        if isinstance(caller, _Caller) and threading.current_thread() is not threading.main_thread():
            caller.missed_signals |= args[0] in (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
        return set_handler(*args)

    subprocess.Popen.__init__, signal.signal = noting_start, noting_handler  # type: ignore[method-assign, assignment]


def keep_files_flushed() -> None:
    """Call it after the import. A host may be killed, so it flushes the task's open logs after each episode."""
    _FILES.extend(found for found in gc.get_objects() if type(found) in (io.TextIOWrapper, io.BufferedWriter))
    _flush_files()


def _flush_files() -> None:
    for file in _FILES:
        with suppress(OSError, ValueError):
            file.flush()


@dataclasses.dataclass
class _Episode:
    caller: _Caller
    environment: Environment | None = None
    request: "asyncio.Task[None] | None" = None
    waits: list[ExitStack] = dataclasses.field(default_factory=list)  # an agent's calls to the model


class _Host:
    def __init__(self, tasks: Tasks, timeout_s: float, main: _MainThread) -> None:
        self._tasks = tasks
        self._timeout_s = timeout_s
        self._main = main
        self._episodes: dict[int, _Episode] = {}
        self._running: set[asyncio.Task[None]] = set()
        self._writer: asyncio.StreamWriter
        self._process, self._first_size = psutil.Process(), 0

    async def run(self, connection: socket.socket) -> NoReturn:
        reader, self._writer = await asyncio.open_unix_connection(sock=connection, limit=LONGEST_LINE)
        self._send(pid=os.getpid())
        self._ping()
        try:
            async for line in reader:
                self._receive(*json.loads(line))
        finally:
            exit_normally()

    def _receive(self, number: int, method: str, arguments: list[Any]) -> None:
        if method == "open":
            self._episodes[number] = _Episode(_Caller(self._timeout_s, arguments[0], self._main))
        episode = self._episodes[number]
        if method == "pause_clock":
            episode.waits.append(wait := ExitStack())
            wait.enter_context(episode.caller.off_the_clock())
        elif method == "resume_clock":
            episode.waits.pop().close()
        else:
            episode.request = asyncio.create_task(self._answer(number, episode.request, method, arguments))
            self._running.add(episode.request)
            episode.request.add_done_callback(self._running.discard)

    async def _answer(
        self, number: int, earlier: "asyncio.Task[None] | None", method: str, args: list[Any]
    ) -> None:
        episode = self._episodes[number]
        if earlier and not earlier.done():  # the worker has given up waiting for that one
            earlier.cancel()
            await asyncio.wait([earlier])
        try:
            answer = {"result": await self._carry_out(episode, method, args)}
            json.dumps(answer, default=str)  # a result that cannot be sent is an error too
            if episode.caller.missed_signals:  # it may have caught the error, and scored a right answer 0
                raise EpisodeError(NO_SIGNALS)
        except Exception as error:
            kind = type(error) if type(error) in ERRORS.values() else EpisodeError
            text = str(error) if isinstance(error, SaltstreamError) else format_error(error)
            answer = {"error": text, "kind": kind.__name__}
        self._send(episode=number, method=method, **answer)
        if method == "close":
            stopped = await episode.caller.stop()
            del self._episodes[number]
            _flush_files()
            stuck = "main" if episode.caller.holds_main else not stopped
            self._send(ended=number, timed_out=episode.caller.timed_out, stuck=stuck, grown=self._has_grown())

    def _has_grown(self) -> bool:
        """Since its first episode ended. By then it has loaded whatever the task loads on first use."""
        size = self._process.memory_info().rss
        self._first_size = self._first_size or size
        return bool(size - self._first_size > max(self._first_size, LEAK_BYTES))

    async def _carry_out(self, episode: _Episode, method: str, arguments: list[Any]) -> Any:
        if method == "open":
            _, row, max_turns, method, *arguments = arguments
            episode.environment = self._tasks.of(row).environment(row, episode.caller, max_turns)
        if (environment := episode.environment) is None:
            return None
        if method == "reset":
            return await environment.reset()
        if method == "step":
            return dataclasses.astuple(await environment.step(_reply(*arguments[0])))
        if method == "join_group":
            return None
        if method == "score":
            shown = msgspec.convert(arguments[0], list[Submission])
            return msgspec.to_builtins(await environment.score(shown, arguments[1]))
        if method == "run_agent":
            return msgspec.to_builtins(await environment.run_agent(*arguments))
        if episode.caller.timed_out:  # stop the call first, or it would slow close() down
            await episode.caller.stop()
        return await environment.finish()

    def _ping(self) -> None:
        if self._episodes:
            self._send()
        asyncio.get_running_loop().call_later(PING_SECONDS, self._ping)

    def _send(self, **message: object) -> None:
        self._writer.write(json.dumps(message, default=str).encode() + b"\n")


def _reply(tokens: list[int], text: str, stopped: bool, parsed: Any) -> Reply:
    return Reply(array("i"), tokens, text, stopped, msgspec.convert(parsed, ParsedReply | None))


def exit_normally() -> NoReturn:
    """Run the task's atexit functions, and do not wait for its threads."""
    atexit._run_exitfuncs()
    _flush_files()
    os._exit(0)


def serve(connection: socket.socket, tasks: Tasks, timeout_s: float) -> NoReturn:
    main = _MainThread()
    host = _Host(tasks, timeout_s, main)
    threading.Thread(target=asyncio.run, args=(host.run(connection),), name="host", daemon=True).start()
    while True:
        with suppress(BaseException):  # a reward function's alarm may go off after it has returned
            main.queue.run()
