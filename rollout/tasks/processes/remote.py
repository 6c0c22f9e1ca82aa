"""Plays episodes whose environments live in other processes. The worker itself never imports the task."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import asdict
from typing import Any

import anyio
import msgspec

from buffer.errors import SaltstreamError
from buffer.messages import Lease
from rollout.chat.conversation import Reply
from rollout.chat.messages import Message, Row, row_messages
from rollout.settings import EnvSettings
from rollout.tasks.adapters.agent import AgentEnvironment
from rollout.tasks.base import Environment
from rollout.tasks.processes.pool import Need, Pool
from rollout.tasks.processes.process import Host
from rollout.tasks.registry import TaskForm, TaskPlayer, Tasks
from rollout.tasks.step import Step, Submission, Verdict


class _Session:
    """One episode's environment in some host. Its first call finds the host, and makes the environment there."""

    def __init__(self, pool: Pool, need: Need, row: Row, max_turns: int) -> None:
        self._pool = pool
        self._need = need
        self._opening = (need.group, row, max_turns)
        self._place: tuple[Host, int] | None = None

    @property
    def is_open(self) -> bool:
        return self._place is not None

    async def call(self, method: str, *arguments: object) -> Any:
        if self._place is None:
            self._place = await self._pool.acquire(self._need)
            method, arguments = "open", (*self._opening, method, *arguments)
        host, episode = self._place
        result = await host.call(episode, self._need.group, method, *arguments)
        return result

    def send(self, method: str) -> None:
        if self._place:
            self._place[0].send(self._place[1], method)

    async def close(self, *, wait: bool) -> None:
        """Without `wait`, the host closes the environment in its own time."""
        if self._place and wait:
            with suppress(SaltstreamError):  # the episode is over, so nothing is lost with its process
                await self.call("close")
        else:
            self.send("close")


def _for_sending(reply: Reply) -> tuple[object, ...]:
    return reply.tokens, reply.text, reply.stopped, reply.parsed and asdict(reply.parsed)


class _RemoteEnvironment(Environment):
    def __init__(self, pool: Pool, form: TaskForm, row: Row, lease: Lease, max_turns: int) -> None:
        self.tools, self._form, self._row = form.tools, form, row
        self.parses_replies = form.parses_replies
        self.scores_episodes = form.plain_reward is not None
        self.scores_groups = form.plain_group_reward is not None
        self._session = lambda main_thread: _Session(
            pool, Need(lease.id, main_thread, lease.interruptions), row, max_turns
        )
        self._shared = self._session(False)

    async def reset(self) -> list[Message]:
        messages: list[Message] = (
            await self._shared.call("reset") if self._form.kind == "class" else row_messages(self._row)
        )
        return messages

    async def step(self, reply: Reply) -> Step:
        if self._form.kind != "class" and reply.parsed is not None and reply.parsed.calls == []:
            return Step(done=True)
        return Step(*await self._shared.call("step", _for_sending(reply)))

    async def join_group(self) -> None:
        """An open session keeps the group's process for it, so the reward can read what its tools left there."""
        if self._form.kind == "tools":
            await self._shared.call("join_group")

    async def score(self, shown: list[Submission], together: bool) -> list[Verdict]:
        """Once a tool has run, reward functions stay in its process, and can read what the tool left there."""
        stays = self._shared.is_open or (self.scores_groups and self._form.kind == "tools")
        plain = self._form.plain_group_reward if together else self._form.plain_reward
        session = self._shared if stays else self._session(bool(plain))
        try:
            return msgspec.convert(
                await session.call("score", msgspec.to_builtins(shown), together), list[Verdict]
            )
        finally:
            if not stays:
                await session.close(wait=False)

    async def run_agent(self, base_url: str) -> Verdict:
        return msgspec.convert(await self._shared.call("run_agent", base_url), Verdict)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        self._shared.send("pause_clock")
        try:
            yield
        finally:
            self._shared.send("resume_clock")

    async def finish(self) -> None:
        await self._shared.close(wait=self._form.kind == "class")


class _RemoteAgent(_RemoteEnvironment, AgentEnvironment):
    """The agent's endpoint stays in the worker, with the conversation."""


class _RemoteTasks:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def environment(self, row: Row, lease: Lease, max_turns: int) -> Environment:
        await self._pool.loaded.wait()
        forms = self._pool.forms  # a task that only rows name is a built-in or SkyRL's, and so a class
        form = forms.get("") or forms.get(str(row.get("env_class"))) or TaskForm("class")
        kind = _RemoteAgent if form.kind == "agent" else _RemoteEnvironment
        return kind(self._pool, form, row, lease, max_turns)


@asynccontextmanager
async def open_tasks(
    settings: EnvSettings, workdir: str, warn: Callable[[str], None]
) -> AsyncIterator[TaskPlayer]:
    """The run's tasks, in processes unless `env.processes` is 0. None of those outlives this block."""
    if settings.processes == 0:
        yield await anyio.to_thread.run_sync(Tasks, settings, workdir, abandon_on_cancel=True)
        return
    pool, lifetime = Pool(settings, workdir, warn), anyio.CancelScope(shield=True)

    async def run_pool() -> None:
        with lifetime:  # shielded, so that cancelled episodes can still close their environments
            await pool.run()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_pool)
        try:
            yield _RemoteTasks(pool)
        finally:
            lifetime.cancel()
