"""Starts a task's processes, and cleans up after them. It runs as `python -m rollout.tasks.processes.zygote FD FD`.

The first process is the reaper. Its only child, the zygote, imports the task and then forks whenever the worker sends
it a pair of sockets. So a model that is loaded at import is loaded once, and the forks share its memory. If the import
leaves something that a fork would break, the zygote serves the worker itself.

The reaper stays small: only the zygote imports the rest of Saltstream.
"""

import atexit
import ctypes
import fcntl
import gc
import json
import os
import select
import signal
import socket
import stat
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

POLL_SECONDS = 0.02
# Once the worker has gone, a process has this long to close its environments and run its atexit functions.
EXIT_SECONDS = 6.0
_PR_SET_CHILD_SUBREAPER = 36
# A daemon leaves its parent and its session, but it keeps this variable, which tells us who started it.
_STARTED_BY = "SALTSTREAM_TASK_PROCESS"


def _report(status: socket.socket, **fields: object) -> None:
    """Send a `protocol.Report`."""
    with suppress(OSError):
        status.sendall(json.dumps(fields).encode() + b"\n")


def _sockets(descriptors: list[int]) -> list[socket.socket]:
    """Programs that the task starts must not inherit them."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    return [socket.socket(fileno=descriptor) for descriptor in descriptors]


class _Parent:
    """Forks children, tells the worker how each one ended, and kills what they leave running."""

    def __init__(self) -> None:
        # As a subreaper we become the parent of all orphans below us, even those that left their session.
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.children: dict[int, socket.socket] = {}  # each one's status socket, by pid
        self._spared = {child.pid for child in psutil.Process().children()}  # the import started these

    def fork(
        self, run: Callable[[socket.socket], object], connection: socket.socket, status: socket.socket
    ) -> None:
        with connection:
            try:
                pid = os.fork()
            except OSError as error:
                _report(status, cannot_fork=error.strerror)
                status.close()
                return
            if pid:
                self.children[pid] = status
                return
            try:
                os.setpgid(0, 0)
                for other in self.children.values():
                    other.close()
                _report(status, pid=os.getpid())
                run(connection)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            os._exit(1)

    def reap(self) -> None:
        ended = {}
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] in self.children:
                    ended[self.children.pop(child[0])] = os.waitstatus_to_exitcode(child[1])
                    with suppress(OSError):
                        os.killpg(child[0], signal.SIGKILL)
        if ended:
            _kill_children(sparing=self._spared | self.children.keys())
        for status, code in ended.items():
            _report(status, exit_code=code)
            status.close()

    def wait_for_children(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.children and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self.reap()


def _starter(orphan: psutil.Process) -> int:
    """The pid of the task's process from which an orphan descends."""
    with suppress(psutil.Error, KeyError, ValueError):
        return int(orphan.environ()[_STARTED_BY])
    return os.getpgid(orphan.pid)


def _kill_children(sparing: Collection[int] = ()) -> None:
    """Those that are in `sparing`, or were started by one that is, live on.

    The children of each one that dies become ours, so this repeats until none is left.
    """
    while True:
        doomed = []
        for child in psutil.Process().children():
            with suppress(OSError, psutil.Error):
                if not (sparing and (child.pid in sparing or _starter(child) in sparing)):
                    child.kill()
                    doomed.append(child.pid)
        if not doomed:
            return
        for pid in doomed:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def _open_files() -> set[int]:
    """The descriptors that two processes cannot both use: sockets, pipes, and files that are being read."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
            if not stat.S_ISCHR(mode) and not (stat.S_ISREG(mode) and flags & os.O_ACCMODE == os.O_WRONLY):
                found.add(descriptor)
    return found


def _why_not_forkable(files_before: set[int]) -> str:
    """A fork has none of its parent's threads, which CUDA and OpenMP need, and shares its connections."""
    if sys.platform != "linux":
        return "forking is safe only on Linux"
    # OpenBLAS's threads do no harm: it stops them at a fork, and starts them again when needed. So fork once first.
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    threads = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
    # Nor does the background thread of pyarrow's allocator, which a fork can do without.
    if len([name for name in threads if name != "jemalloc_bg_thd"]) > 1:
        return "importing it starts threads"
    return "importing it opens a connection or a file" if _open_files() - files_before else ""


def _no_debugger(*_: object, **__: object) -> NoReturn:
    from bdb import BdbQuit

    raise BdbQuit("breakpoint() has no terminal in a run. It works under python -m trainer.play")


def _zygote(control: socket.socket, status: socket.socket) -> NoReturn:
    import anyio
    import msgspec

    from buffer.errors import ConfigError
    from buffer.text import printable
    from rollout.chat.template import Chat
    from rollout.tasks.calls import is_async
    from rollout.tasks.processes.guarded_calls import notice_alarms
    from rollout.tasks.processes.protocol import Setup
    from rollout.tasks.processes.serve import OpenLogs, exit_normally, serve
    from rollout.tasks.registry import Tasks

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with control.makefile("rb") as lines:
        if not (line := lines.readline()).endswith(b"\n"):  # the worker has gone already
            os._exit(0)
    setup = msgspec.json.decode(line, type=Setup)
    sys.path[:], spec, chat = setup.python_path, setup.spec, Chat.from_files(setup.chat)
    del line, setup
    files_before = _open_files()
    notice_alarms()
    sys.breakpointhook = _no_debugger
    try:
        tasks = Tasks(spec.env, spec.workdir)
    except ConfigError as error:
        _report(status, import_error=printable(str(error)))
        os._exit(2)
    if any(task.parses_replies for task in tasks.loaded()):
        chat.load_parser()
    logs, why_not_forkable = OpenLogs(), _why_not_forkable(files_before)
    logs.flush()
    has_plain_rewards = not all(is_async(reward.function) for reward in tasks.rewards())
    _report(status, why_not_forkable=why_not_forkable, has_plain_rewards=has_plain_rewards)
    if why_not_forkable:
        serve(control, spec, chat, tasks, logs, is_fork=False)

    def serve_in_fork(connection: socket.socket) -> None:
        control.close()
        status.close()
        os.environ[_STARTED_BY] = str(os.getpid())
        atexit._clear()  # what the import registered is the zygote's to run
        # Otherwise all forks would draw the same numbers. Python seeds its own generator again by itself.
        for library in sys.modules.keys() & {"numpy.random", "torch"}:
            sys.modules[library].seed()
        serve(connection, spec, chat, tasks, logs, is_fork=True)

    anyio.run(anyio.sleep, 0)  # loads its backend here, once, and not in every fork
    gc.freeze()  # so that garbage collection in a fork does not copy the memory that it shares
    parent = _Parent()
    while True:
        parent.reap()
        if select.select([control], [], [], POLL_SECONDS)[0]:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if not descriptors:  # the worker has gone
                parent.wait_for_children(EXIT_SECONDS)
                exit_normally(logs)
            parent.fork(serve_in_fork, *_sockets(descriptors))


def main() -> None:
    """The reaper. The worker holds its standard input open, so that input ends however the worker does."""
    control, status = _sockets([int(argument) for argument in sys.argv[1:]])
    parent = _Parent()
    parent.fork(partial(_zygote, status=status), control, status)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # it has to outlive the others
        signal.signal(number, signal.SIG_IGN)
    while parent.children and not select.select([0], [], [], POLL_SECONDS)[0]:
        parent.reap()
    parent.wait_for_children(EXIT_SECONDS + 1)
    # Outside Linux orphans do not come to us, and only their process group reaches them.
    for pid in parent.children:
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    _kill_children()


if __name__ == "__main__":
    main()
