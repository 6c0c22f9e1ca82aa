"""Chooses the process for each group, and for each call of a plain reward function.

Groups are spread over one process for each core. A plain reward function borrows an empty process for one call, so
that it has a main thread and can be killed alone. If a process dies with one group in it, that group is at fault. If it
had several, they are all played again in smaller company, which in the end finds the one at fault.
"""

import asyncio
import math
import sys
from collections.abc import Callable
from typing import Any

import anyio
import psutil
from anyio.abc import TaskGroup

from buffer.errors import ConfigError
from buffer.messages import Trajectory
from buffer.waiting import Signal, keep_trying, reminding
from rollout.chat.template import Chat
from rollout.errors import Interrupted
from rollout.model.cores import usable_cores
from rollout.settings import WorkerSpec
from rollout.tasks.boundary import Callbacks, Job
from rollout.tasks.processes.channel import Call
from rollout.tasks.processes.handles import Process, Zygote
from rollout.tasks.processes.protocol import Generate, Play, Question, Score, Setup, WaitOutOutage

# Unless env.processes is set, there may be this many processes, or four for each core if that is more.
# Each takes about 8 MB.
MOST_FORKS = 128
FULL_MEMORY_PERCENT = 90
# The time between looks at whether a reward function is computing. It grows as the call goes on.
FIRST_LOOK_SECONDS, LONGEST_LOOK_SECONDS = 0.002, 0.1


class Pool:
    def __init__(self, spec: WorkerSpec, chat: Chat, warn: Callable[[str], None]) -> None:
        self.ready = anyio.Event()  # the task has been imported
        self._spec = spec
        self._chat = chat
        self._warn = warn
        self._cores = usable_cores()
        self._zygotes: list[Zygote] = []
        self._spare_zygote: Zygote | None = None  # the one to ask for the next process
        self._forking = asyncio.Lock()
        self._processes: list[Process] = []
        self._placing = asyncio.Lock()  # groups get their processes in the order in which they came
        self._changed = Signal()

        # These follow from the import.
        self._running: TaskGroup
        self._most_processes = self._most_players = self._slot_count = 0
        self._compute_slots: asyncio.Semaphore  # a reward function holds one while it computes

    async def run(self) -> None:
        """Import the task, and then run processes until cancelled. None of them outlives this call."""
        try:
            self._spare_zygote = await self._start_zygote()
            self._set_limits(self._spare_zygote)
            async with anyio.create_task_group() as self._running:
                self.ready.set()
                await anyio.sleep_forever()
        finally:
            for zygote in self._zygotes:
                await zygote.close()

    def _set_limits(self, zygote: Zygote) -> None:
        wanted = self._spec.env.processes
        if zygote.why_not_forkable:
            # Each process has to import the task, which is too slow and too large to do for a single call.
            self._most_processes = self._most_players = wanted or 1
            if not wanted:
                self._warn(
                    f"The task runs in a single process, because {zygote.why_not_forkable}. To use more cores, set "
                    "env.processes: each process then imports the task for itself"
                )
        else:
            self._most_processes = wanted or max(MOST_FORKS, 4 * self._cores)
            self._most_players = min(
                self._cores,
                math.ceil(self._most_processes / 2) if zygote.has_plain_rewards else self._most_processes,
            )
        self._slot_count = min(2 * self._cores, self._most_processes - self._most_players)
        self._compute_slots = asyncio.Semaphore(self._slot_count)

    async def play(self, job: Job, worker: Callbacks) -> list[Trajectory]:
        await self.ready.wait()
        # A group may have only half of the slots, so that one whose rewards all spin holds up no other.
        own_slots = asyncio.Semaphore(max(1, self._slot_count // 2))

        async def answer_back(question: Question, _number: int) -> Any:
            match question:
                case Generate(episode):
                    return await worker.generate(episode, question.request())
                case Score():
                    return await self._score(job, question, own_slots)
                case WaitOutOutage(error):
                    return await worker.wait_out_outage(error)

        process = await self._process_for(job)
        played: list[Trajectory] = await process.ask(job.group, Play(job), answer_back).result(
            list[Trajectory]
        )
        return played

    async def _process_for(self, job: Job) -> Process:
        # If the group is in a process already, it is waiting out an outage, and this job replays an earlier episode to
        # test the task (see outages.py). That must go to the same process, since there may be no other.
        for process in self._processes:
            if job.group in process.groups and not (process.scoring or process.dead):
                if process.retired:
                    raise Interrupted("The task fails in a process that is about to be replaced")
                return process
        most_groups = self._most_groups(job.interruptions)
        async with self._placing:
            with reminding("Waiting for one of the task's processes to finish its groups"):
                while not (chosen := self._place(most_groups)):
                    await self._changed.next().wait()
        return chosen

    def _place(self, most_groups: float) -> Process | None:
        """An empty process, unless enough with room are playing. Then the least busy of those. None if all are full."""
        playing = [one for one in self._processes if one.groups and not (one.scoring or one.retired)]
        with_room = [
            one for one in playing if one.most_groups == most_groups and len(one.groups) < most_groups
        ]
        if len(with_room) < self._most_players and (empty := self._take_empty()):
            empty.scoring, empty.most_groups = False, most_groups
            return empty
        return min(with_room, key=lambda one: len(one.groups), default=None)

    def _most_groups(self, interruptions: int) -> float:
        """How many groups may share a process, once they have been in that many processes that died.

        With processes to spare, each suspect gets its own. With few, playing 256 suspects one after another would take
        too long, so they are played 32 at a time, then 4, and then alone.
        """
        if not interruptions:
            return math.inf
        return 1 if self._most_processes >= MOST_FORKS else max(1, 256 // 8**interruptions)

    async def _score(self, job: Job, question: Score, own_slots: asyncio.Semaphore) -> str | None:
        """None if no process is free. The group's own process then calls the reward functions.

        Calls that compute take turns, or they would slow each other into their timeouts. A call that is seen to wait,
        as for a judge, gives its slot back, so that any number of those run at once.
        """
        if not self._slot_count:
            return None
        async with own_slots, self._compute_slots:
            if (process := self._take_empty()) is None:
                return None
            process.scoring = True
            call = process.ask(job.group, question)
            await _while_computing(process, call)
        verdicts: str = await call.result(str)
        return verdicts

    def _take_empty(self) -> Process | None:
        """An idle process, or else a new one if the limits allow."""
        process = next((one for one in self._processes if not (one.groups or one.retired)), None)
        if process is None and self._may_add_process():
            self._processes.append(process := Process(self._changed.notify, self._warn))
            self._running.start_soon(self._run_process, process)
        return process

    def _may_add_process(self) -> bool:
        count = len(self._processes)
        return count < self._most_processes and (
            count < self._cores or psutil.virtual_memory().percent < FULL_MEMORY_PERCENT
        )

    async def _run_process(self, process: Process) -> None:
        try:
            async with self._forking:
                zygote = self._spare_zygote
                if zygote is None or not zygote.alive:
                    # The import has worked before, so if it fails now, a server that it needs may be down.
                    zygote = await keep_trying(self._start_zygote, self._spec.env.outage_s, on=ConfigError)
                self._spare_zygote = None if zygote.why_not_forkable else zygote
                child = await zygote.fork()
        except OSError as error:
            self._most_processes = max(1, min(self._most_processes, len(self._processes) * 3 // 4))
            self._warn(f"The system allows the task no more processes ({error}), so it gets fewer")
            process.end("could not be started", its_fault=False)
        else:
            await process.run(child, self._spec.env.timeout_s)
            if zygote.why_not_forkable:
                await zygote.close()
        self._processes.remove(process)
        self._changed.notify()

    async def _start_zygote(self) -> Zygote:
        zygote = Zygote()
        self._zygotes = [*(other for other in self._zygotes if other.alive), zygote]
        await zygote.import_task(Setup(self._spec, self._chat.files(), list(map(str, sys.path))))
        return zygote


async def _while_computing(process: Process, call: Call) -> None:
    """Returns when the call has ended, or its process has been seen not to compute twice in a row."""
    seconds, idle_looks = FIRST_LOOK_SECONDS, 0
    while idle_looks < 2 and not (await asyncio.wait([call.reply], timeout=seconds))[0]:
        idle_looks = 0 if process.is_computing() else idle_looks + 1
        seconds = FIRST_LOOK_SECONDS if idle_looks else min(1.5 * seconds, LONGEST_LOOK_SECONDS)
