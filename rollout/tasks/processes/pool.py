"""Decides which process makes each call, and starts and ends those processes.

There are two kinds of use. A plain reward function gets a process to itself for one call, so that it has a
main thread. Episodes with state, tools and coroutines share a few processes, a whole group in each.
"""

import asyncio
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anyio
import psutil
from anyio.abc import TaskGroup

from rollout.model.cores import usable_cores
from rollout.settings import EnvSettings
from rollout.tasks.processes.host import PING_SECONDS
from rollout.tasks.processes.process import Host, Zygote
from rollout.tasks.registry import TaskForm

MOST_FORKS = 128  # or four for each core, unless env.processes says otherwise. Each takes about 8 MB
LOOK_SECONDS = 0.003  # between looks at whether running calls compute or only wait
FULL_MEMORY_PERCENT = 90


@dataclass(frozen=True)
class Need:
    group: str
    main_thread: bool
    interruptions: int  # how often a process that this prompt shared has died


class Pool:
    def __init__(self, settings: EnvSettings, workdir: str, warn: Callable[[str], None]) -> None:
        self.forms: dict[str, TaskForm] = {}
        self.loaded = anyio.Event()
        self._settings = settings
        self._workdir = workdir
        self._tasks: TaskGroup
        self._warn = warn
        self._cores = usable_cores()
        self._forkable = True
        self._most = 0
        self._zygotes: list[Zygote] = []
        self._spare_zygote: Zygote | None = None  # the one to ask for the next host
        self._starting = anyio.Lock()
        self._hosts: set[Host] = set()
        self._idle: list[Host] = []
        self._scoring: dict[Host, float] = {}  # those that one call has to itself, and since when
        self._shared: dict[Host, float] = {}  # the others, with the most groups that each may hold
        self._seen_waiting: set[Host] = set()  # those of `_scoring` that have been seen not to compute
        self._look_at = 0.0
        self._waiting: dict[Need, deque[asyncio.Future[tuple[Host, int]]]] = {}
        self._numbers = itertools.count()
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Import the task, and then hand out processes until cancelled. None of them outlives this call."""
        try:
            async with anyio.create_task_group() as self._tasks:
                await self._serve()
        finally:
            for zygote in self._zygotes:
                await zygote.close()

    async def _serve(self) -> None:
        zygote = self._spare_zygote = await self._start_zygote()
        self.forms, self._forkable = zygote.forms, not zygote.why_not_forkable
        self._most = self._settings.processes or (max(MOST_FORKS, 4 * self._cores) if self._forkable else 1)
        if not (self._forkable or self._settings.processes):
            self._warn(
                f"The task runs in a single process, because {zygote.why_not_forkable}. To use more cores, set "
                "env.processes: each process then imports the task for itself"
            )
        self.loaded.set()
        self._tasks.start_soon(self._kill_silent_hosts)
        while True:
            self._changed.clear()
            with anyio.move_on_after(LOOK_SECONDS if self._dispatch() else None):
                await self._changed.wait()

    async def _kill_silent_hosts(self) -> None:
        """Silence is counted in ticks, so that a pause of the worker itself is not held against them."""
        while True:
            await anyio.sleep(PING_SECONDS)
            for host in (*self._scoring, *self._shared):
                host.silent_seconds += PING_SECONDS * host.started
                if host.silent_seconds > self._settings.timeout_s + 1:
                    host.kill(
                        f"held the GIL for longer than env.timeout_s = {self._settings.timeout_s:g}, and was killed"
                    )

    async def acquire(self, need: Need) -> tuple[Host, int]:
        """A process, and the number of a new episode in it. The caller must open that episode and close it."""
        granted: asyncio.Future[tuple[Host, int]] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(need, deque()).append(granted)
        self._changed.set()
        try:
            return await granted
        except anyio.get_cancelled_exc_class():
            if granted.done() and not granted.cancelled():
                self._on_message(granted.result()[0], {"ended": granted.result()[1]})
            raise

    def _dispatch(self) -> bool:
        """Serve waiting groups in order of arrival. Returns whether some call is waiting only for a core."""
        computing: Counter[str] | None = None
        blocked = (
            False  # an earlier group is waiting for a process to empty, which later ones must not prevent
        )
        for need, waiters in list(self._waiting.items()):
            while waiters:
                if waiters[0].done():
                    waiters.popleft()
                    continue
                if need.main_thread and self._forkable and (self._scoring or self._has_empty()):
                    computing = self._computing() if computing is None else computing
                    host = self._for_scoring(need, computing, blocked)
                    blocked |= host is None and need.interruptions > 0
                else:
                    host = self._for_sharing(need, blocked)
                    blocked |= host is None
                if host is None:
                    break
                host.episodes[number := next(self._numbers)] = need.group
                host.groups[need.group] += 1
                waiters.popleft().set_result((host, number))
            if not waiters:
                del self._waiting[need]
        return bool(self._waiting) and computing is not None

    def _computing(self) -> Counter[str]:
        """How many of each group's scoring calls use a core. Only the newest count: the rest were seen to wait."""
        newest, now = (
            dict(itertools.islice(reversed(self._scoring.items()), 4 * self._cores)),
            time.monotonic(),
        )
        if now > self._look_at and len(self._hosts) >= min(self._cores, self._most):
            for host in newest.keys() - self._seen_waiting:
                if now - newest[host] > LOOK_SECONDS and not host.is_computing():
                    self._seen_waiting.add(host)
            self._look_at = now + 4 * (time.monotonic() - now)  # looking takes a quarter of our time at most
        return Counter(group for host in newest.keys() - self._seen_waiting for group in host.groups)

    def _for_scoring(self, need: Need, computing: Counter[str], blocked: bool) -> Host | None:
        """Calls that compute take turns on the cores, and calls that only wait all run at once.

        The other group that computes most is not counted, so that one prompt that spins holds up no other.
        """
        greediest = max((count for group, count in computing.items() if group != need.group), default=0)
        if computing.total() - greediest >= self._cores:
            return None
        if (
            not self._has_empty()
        ):  # if every process only waits, this call waits beside one of them, on a thread
            if blocked or need.interruptions or computing.total():
                return None
            open_to_all = (host for host in self._scoring if not (host.retired or host.isolating))
            return min(open_to_all, key=lambda host: len(host.episodes), default=None)
        computing[need.group] += 1
        self._scoring[host := self._take_empty()] = time.monotonic()
        self._seen_waiting.discard(host)
        host.isolating = need.interruptions > 0
        return host

    def _for_sharing(self, need: Need, blocked: bool) -> Host | None:
        if own := next(
            (host for host in self._shared if need.group in host.groups and not host.has_ended), None
        ):
            return own
        if blocked:
            return None
        most = self._most_groups(need.interruptions)
        alike = [
            host
            for host, limit in self._shared.items()
            if limit == most > len(host.groups) and not host.retired
        ]
        if len(alike) < (self._cores if self._forkable else self._most) and self._has_empty():
            self._shared[host := self._take_empty()] = most
            return host
        return min(alike, key=lambda host: len(host.episodes), default=None)

    def _most_groups(self, interruptions: int) -> float:
        """A crash can be blamed on a prompt only if that had the process to itself. Where processes are too few for
        every suspect to have one, the search narrows in steps, so that most prompts need not wait for a turn alone."""
        if not interruptions:
            return math.inf
        return 1 if self._most >= MOST_FORKS else max(1, 256 // 8**interruptions)

    def _has_empty(self) -> bool:
        if self._idle or len(self._hosts) < min(self._most, self._cores):
            return True
        return len(self._hosts) < self._most and psutil.virtual_memory().percent < FULL_MEMORY_PERCENT

    def _take_empty(self) -> Host:
        if self._idle:
            return self._idle.pop()  # the one used last, whose caches are warm
        self._hosts.add(host := Host(self._on_message))
        self._tasks.start_soon(self._run_host, host)
        return host

    def _on_message(self, host: Host, message: dict[str, Any]) -> None:
        if "cannot_fork" in message:
            self._most = max(1, min(self._most, len(self._hosts) * 3 // 4))
            self._warn(
                f"The system allows the task no more processes ({message['cannot_fork']}), so it gets fewer"
            )
        if "ended" not in message:
            return
        # A call that timed out may have left threads or processes behind. A new fork costs next to nothing.
        host.retired |= bool(message.get("stuck") or (message.get("timed_out") and self._forkable))
        host.retired |= bool(message.get("grown"))
        host.groups -= Counter([host.episodes.pop(message["ended"])])
        if host.retired and (message.get("stuck") == "main" or not host.episodes):
            host.kill("was killed, to end a call that took longer than env.timeout_s", blame=False)
        elif not host.episodes:
            self._scoring.pop(host, None)
            self._shared.pop(host, None)
            self._idle.append(host)
            host.silent_seconds = 0.0
        self._changed.set()

    async def _run_host(self, host: Host) -> None:
        async with self._starting:
            zygote = self._spare_zygote
            if zygote is None or not zygote.alive:
                zygote = await self._start_zygote()
            self._spare_zygote = None if zygote.why_not_forkable else zygote
            connection = await zygote.new_host()
        await host.listen(connection)
        if zygote.why_not_forkable:
            await zygote.close()
        self._hosts.discard(host)
        self._seen_waiting.discard(host)
        self._scoring.pop(host, None)
        self._shared.pop(host, None)
        self._idle = [other for other in self._idle if other is not host]
        self._changed.set()

    async def _start_zygote(self) -> Zygote:
        zygote = Zygote(self._settings, self._workdir)
        self._zygotes = [*(other for other in self._zygotes if other.alive), zygote]
        await zygote.load()
        return zygote
