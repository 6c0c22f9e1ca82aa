"""A worker's life: wait for a run, serve it through outages, and hand everything back on leaving."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import anyio
import msgspec
from anyio.lowlevel import checkpoint

from buffer.client.producer import Producer, RunView
from buffer.errors import SaltstreamError, first_error
from buffer.waiting import Reminder, Signal, in_background, keep_trying
from rollout.chat.template import Chat
from rollout.dispatcher import Dispatcher
from rollout.engines.base import Engine
from rollout.errors import EngineTaken, EngineUnavailable
from rollout.groups import GroupMaker
from rollout.model.weights.mirror import Mirror
from rollout.settings import WorkerSpec
from rollout.sync.syncer import WeightSyncer
from rollout.tasks.boundary import Player
from rollout.tasks.players import open_player

log = logging.getLogger(__name__)

# The worker stops after its engine has been lost this many times with no group committed in between.
FRUITLESS_OUTAGES = 3
MOST_WARNINGS = 100  # about the task. Every heartbeat carries them all

EngineFactory = Callable[[WorkerSpec, RunView, Chat], Engine]


class Worker:
    def __init__(self, producer: Producer, make_engine: EngineFactory, takes_turns: bool = False) -> None:
        self._takes_turns = takes_turns
        self._producer = producer
        self._make_engine = make_engine
        # It is notified when the run changes, the engine has a new version, or there is room for more groups.
        self._changed = Signal()

    async def run(self, joined: RunView, warm_up: Callable[[], Awaitable[object]] = checkpoint) -> None:
        """Returns on a run_finished that is newer than `joined`. Cancel it to leave sooner."""
        reason, crashed = "", False
        try:
            async with in_background(partial(self._serve_runs, warm_up)):
                await self._watch(joined)
        except ExceptionGroup as errors:
            error = first_error(errors)
            crashed = not isinstance(error, SaltstreamError)
            reason = repr(error) if crashed else str(error)
            raise error from None
        finally:
            await self._producer.leave(reason, suspect=crashed)

    async def _watch(self, joined: RunView) -> None:
        remind = Reminder(delay=1)
        while (view := await self._producer.beat()).finished in ("", joined.finished):
            self._changed.notify()
            if view.finished:
                remind(
                    "This run had finished before the worker joined. Waiting for a trainer to start it again"
                )
            elif not view.trainer_live:
                remind("Waiting for the run's trainer")
            await self._producer.wait(view)
        log.info(f"The run has finished. This worker made {self._producer.report.groups} groups")

    async def _serve_runs(self, warm_up: Callable[[], Awaitable[object]]) -> None:
        """Start afresh whenever the name passes to a new run, or the run's settings change."""
        producer = self._producer
        await warm_up()
        while True:
            await self._changed.until(lambda: producer.view.trainer_live and not producer.view.finished)
            view = producer.view
            async with in_background(partial(self._serve, view)):
                while producer.view.run_id in (view.run_id, "") and producer.view.spec in (view.spec, ""):
                    await self._changed.next().wait()
            await producer.leave()

    async def _serve(self, view: RunView) -> None:
        spec = msgspec.json.decode(view.spec, type=WorkerSpec)
        chat = await keep_trying(lambda: anyio.to_thread.run_sync(_load_chat, spec), spec.engine.timeout_s)
        async with open_player(spec, chat, self._warn) as player:
            await self._ride_out_outages(view, spec, chat, player)

    def _warn(self, text: str) -> None:
        warnings = self._producer.report.task_warnings
        if text not in warnings and len(warnings) <= MOST_WARNINGS:
            warnings.append(
                text if len(warnings) < MOST_WARNINGS else "Further warnings about the task are left out"
            )
            log.warning(warnings[-1])

    async def _ride_out_outages(self, view: RunView, spec: WorkerSpec, chat: Chat, player: Player) -> None:
        engine = self._make_engine(spec, view, chat)
        report = self._producer.report
        report.engine = engine.name
        log.info(f"Worker {report.name} joined run {spec.run_name!r} with engine {engine.name}")
        tell = partial(self._producer.note_error, "outage", "")
        try:
            outages = 0
            while True:
                groups = report.groups
                error = await self._generate(
                    GroupMaker(view.run_id, spec, player, engine, tell), chat, engine
                )
                outages = outages + 1 if report.groups == groups else 1
                if outages >= FRUITLESS_OUTAGES:
                    raise error
                log.warning(f"Handing all work back. {error}")
                await self._producer.leave(str(error))
                await _wait_for(engine, spec.engine.timeout_s, error)
        finally:
            await engine.close()

    async def _generate(self, maker: GroupMaker, chat: Chat, engine: Engine) -> EngineUnavailable:
        """Runs until the engine is lost, and returns how."""
        syncer = WeightSyncer(engine, self._producer, maker.spec, self._changed, self._takes_turns)
        try:
            async with in_background(syncer.run):
                await Dispatcher(maker, chat, syncer, self._producer, self._changed, self._warn).run()
        except ExceptionGroup as errors:
            if isinstance(error := first_error(errors), EngineUnavailable):
                return error
            raise
        raise AssertionError("the dispatcher returned")


def _load_chat(spec: WorkerSpec) -> Chat:
    mirror = Mirror()
    return Chat.load(Path(mirror.fetch(spec.chat_folder).whole))


async def _wait_for(engine: Engine, seconds: float, error: EngineUnavailable) -> None:
    with anyio.move_on_after(seconds), suppress(EngineTaken):
        await keep_trying(engine.status, seconds)
        return
    raise EngineUnavailable(f"Gave up on the engine after engine.timeout_s = {seconds:g}. {error}")
