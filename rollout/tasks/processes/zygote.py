"""Starts task processes, and cleans up after them. It runs as `python -m rollout.tasks.processes.zygote FD`.

The first process is the reaper. Its only child, the zygote, imports the task and then forks a host whenever
the worker sends it a socket. So a model that is loaded at import is loaded once, and hosts share its memory.
If the import leaves something that a fork would break, the zygote becomes a host itself.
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
from typing import Any, NoReturn

import msgspec
import psutil

POLL_SECONDS = 0.02
EXIT_SECONDS = 1.0  # for a process's atexit functions, once the worker has gone
_PR_SET_CHILD_SUBREAPER = 36
_STARTED_BY = (
    "SALTSTREAM_TASK_PROCESS"  # a daemon keeps this variable, though it leaves its parent and its session
)


def _send(connection: socket.socket, **message: object) -> None:
    with suppress(OSError):  # the newline in front ends any line that a crash cut short
        connection.sendall(b"\n" + json.dumps(message).encode() + b"\n")


class _Parent:
    """Forks children, tells the worker how each one ended, and kills what they leave running."""

    def __init__(self) -> None:
        if sys.platform == "linux":  # orphans then become our children, even those that left their session
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.connections: dict[int, socket.socket] = {}  # each child's socket to the worker, by pid
        self._spared = {child.pid for child in psutil.Process().children()}  # the import started these

    def fork(self, connection: socket.socket, run: Callable[[socket.socket], object]) -> None:
        if pid := os.fork():
            self.connections[pid] = connection
            return
        try:
            os.setpgid(0, 0)
            for other in self.connections.values():
                other.close()
            run(connection)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)

    def reap(self) -> None:
        ended = {}
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] in self.connections:
                    ended[self.connections.pop(child[0])] = os.waitstatus_to_exitcode(child[1])
                    with suppress(OSError):
                        os.killpg(child[0], signal.SIGKILL)
        if ended:
            _kill_children(sparing=self._spared | self.connections.keys())
        for connection, code in ended.items():
            _send(connection, exit_code=code)
            connection.close()

    def wait_for_children(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.connections and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self.reap()


def _starter(orphan: psutil.Process) -> int:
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
    if not (pid := os.fork()):  # OpenBLAS stops its threads at a fork, and starts them again when needed
        os._exit(0)
    os.waitpid(pid, 0)
    threads = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
    if len([name for name in threads if name != "jemalloc_bg_thd"]) > 1:  # pyarrow's, which survives a fork
        return "importing it starts threads"
    return "importing it opens a connection or a file" if _open_files() - files_before else ""


def _zygote(control: socket.socket) -> NoReturn:
    from buffer.errors import ConfigError
    from rollout.settings import EnvSettings
    from rollout.tasks.processes import host
    from rollout.tasks.registry import Tasks

    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with control.makefile("rb") as lines:
        setup: dict[str, Any] = json.loads(lines.readline())
    sys.path[:] = setup["path"]
    settings, files_before = msgspec.convert(setup["settings"], EnvSettings), _open_files()
    host.watch_user_code()
    try:
        tasks = Tasks(settings, setup["workdir"])
    except ConfigError as error:
        _send(control, error=str(error))
        os._exit(2)
    host.keep_files_flushed()
    reason = _why_not_forkable(files_before)
    _send(control, forms=msgspec.to_builtins(tasks.forms()), why_not_forkable=reason)
    serve = partial(host.serve, tasks=tasks, timeout_s=settings.timeout_s)
    if reason:
        serve(control)

    def become_host(connection: socket.socket) -> None:
        control.close()
        os.environ[_STARTED_BY] = str(os.getpid())
        atexit._clear()  # what the import registered is the zygote's to run
        for library in sys.modules.keys() & {
            "numpy.random",
            "torch",
        }:  # or all hosts would draw the same numbers
            sys.modules[library].seed()
        serve(connection)

    gc.freeze()  # so that collections in a host do not copy the memory that it shares
    parent = _Parent()
    while True:
        parent.reap()
        if select.select([control], [], [], POLL_SECONDS)[0]:
            _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
            if not descriptors:
                parent.wait_for_children(EXIT_SECONDS)
                host.exit_normally()
            os.set_inheritable(descriptors[0], False)
            connection = socket.socket(fileno=descriptors[0])
            try:
                parent.fork(connection, become_host)
            except OSError as error:
                _send(connection, cannot_fork=error.strerror)
                connection.close()


def main() -> None:
    """The worker holds this process's standard input open, so that closes however the worker ends."""
    control, parent = socket.socket(fileno=int(sys.argv[1])), _Parent()
    control.set_inheritable(False)
    parent.fork(control, _zygote)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # it has to outlive the others
        signal.signal(number, signal.SIG_IGN)
    while parent.connections and not select.select([0], [], [], POLL_SECONDS)[0]:
        parent.reap()
    parent.wait_for_children(2 * EXIT_SECONDS)
    for (
        pid
    ) in parent.connections:  # only Linux has orphans come to us, so elsewhere this is all that reaches them
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    _kill_children()


if __name__ == "__main__":
    main()
