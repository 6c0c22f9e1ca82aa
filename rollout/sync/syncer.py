"""Keeps an engine on the run's newest weights, and knows which version it is serving.

The syncer tracks two versions. `live` is the one that the engine serves. It advances only after a load has ended,
and new groups take their salt from it, so a salt is never ahead of the engine. `verified` advances only once the
weights, the probe and the cache have all been checked. A group is committed only when `verified` has reached the
last version that sampled it.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable
from contextlib import suppress
from typing import TypeVar

import anyio
import msgspec

from buffer.client.producer import Producer
from buffer.errors import ConfigError
from buffer.messages import Group, Weights
from buffer.waiting import REMINDER_SECONDS, Reminder, Signal, keep_trying
from rollout.engines.base import Engine, Status, Synced, Update
from rollout.errors import (
    BadSample,
    EngineTaken,
    EngineUnavailable,
    StoreUnavailable,
    WeightsUnreadable,
    WrongWeights,
)
from rollout.salt import WeightVersion, sync_action
from rollout.settings import WorkerSpec
from rollout.sync import probe
from rollout.sync.cache_proof import CacheProof

log = logging.getLogger(__name__)
T = TypeVar("T")


class _Asleep(Exception):
    """Another worker has put the engine to sleep, so it will not answer."""


class WeightSyncer:
    def __init__(
        self, engine: Engine, producer: Producer, spec: WorkerSpec, changed: Signal, takes_turns: bool = False
    ) -> None:
        """With `takes_turns`, the engine sleeps whenever the trainer asks."""
        self._takes_turns = takes_turns
        self.live: WeightVersion | None = None
        self.verified: WeightVersion | None = None
        self.dtype: str = spec.dtype
        self._engine = engine
        self._producer = producer
        self._spec = spec
        self._changed = changed
        self._run_id = producer.view.run_id
        self._status: Status | None = None
        self._cache: CacheProof | None = None
        self._inspect_at = 0.0
        self._progressed_at = time.monotonic()
        self._refused_since = math.inf

    def recheck(self) -> None:
        """Start no more groups until the engine's status has been read again."""
        self.live, self._inspect_at = None, 0.0
        self._changed.notify()

    def with_proofs(self, group: Group) -> Group:
        """A copy of the group that records what was proved. Call this once `verified` has reached its last version."""
        assert self._cache is not None
        return msgspec.structs.replace(
            group, weights_proved=self._spec.engine.prove_weights, cache_proved=self._cache.proved
        )

    async def run(self) -> None:
        while True:
            change = self._changed.next()
            try:
                if time.monotonic() >= self._inspect_at:
                    await self._inspect()
                view = self._producer.view
                # If a failed sync left the engine paused, it cannot sleep until another sync has repaired it.
                broken = self._status is not None and self._status.paused and not self.verified
                if self._takes_turns and view.sleep and view.weights and not broken:
                    await self._sleep(view.weights)
                elif self._target(view.weights) != self.verified and await self._sync():
                    continue
                self._refused_since = math.inf
                # No group is running, so the extra request delays nothing.
                if not self._producer.held:
                    await self._prepare_for_flush()
            except _Asleep:
                continue
            except (EngineTaken, WeightsUnreadable) as error:
                await self._tolerate(error)
                continue
            with anyio.move_on_after(self._inspect_at - time.monotonic()):
                await change.wait()

    def _target(self, weights: Weights | None) -> WeightVersion | None:
        """The version that the engine should serve.

        The engine keeps its present version while Redis is empty, is behind the engine, or holds another run.
        """
        if weights is None or self._producer.view.run_id != self._run_id:
            return self.verified
        target = WeightVersion(self._run_id, weights.lineage, weights.version)
        behind = self.live and target != self.live and sync_action(self.live, target, -1) == "keep"
        return self.verified if behind else target

    async def _inspect(self) -> None:
        """Notice if the engine has restarted, was left paused, was changed by others, or is stuck."""
        before, status = self._status, await self._read_status("report its status")
        now = time.monotonic()
        self._status, self._producer.engine_id = status, status.id
        self._producer.report.note, self._producer.report.warning = status.note, status.warning
        self.dtype = probe.coarsest(self._spec.dtype, status.dtype)
        self._inspect_at = now + self._producer.view.lease_s / 5
        if status.max_context < self._spec.max_context_tokens:
            raise ConfigError(
                f"The engine ({self._engine.name}) takes {status.max_context} tokens. Raise its --max-model-len, "
                f"or lower generator.max_context_tokens from {self._spec.max_context_tokens}."
            )
        if before is None or status.progress != before.progress or not status.open_requests:
            self._progressed_at = now
        elif now - self._progressed_at > self._spec.engine.timeout_s:
            raise self._stuck("answer its requests")

        version = WeightVersion.parse(status.version)
        intact = before is not None and status.id == before.id and not status.paused
        if intact and version and self.verified and version.continues(self.verified):
            self._advance(version, self.verified)
        else:
            if self.verified:
                log.warning(
                    f"The engine ({self._engine.name}) restarted, was left paused or changed. Repairing it."
                )
            self._advance(None, None)
            self._cache = CacheProof(self._engine, self._spec, status.cache_block, self._warn)

    async def _sleep(self, weights: Weights) -> None:
        report = self._producer.report
        if report.asleep_at != weights.path:
            await self._wait_for(self._engine.sleep(), "give its GPU memory back", works_asleep=True)
            report.asleep_at = weights.path
            await self._producer.beat()

    async def _sync(self) -> bool:
        """Load the newest version and check it. Returns False if the engine is already at or past that version."""
        producer, report = self._producer, self._producer.report
        await self._prepare_for_flush()
        try:
            view = await producer.beat(pin=True)
            target = self._target(view.weights)
            if view.weights is None or target is None or target == self.verified:
                return False
            report.asleep_at = ""
            synced = await self._load(
                Update(target, view.weights.path, view.last_flush, self._spec.engine.prove_weights)
            )
        finally:
            producer.unpin()
        report.paused_seconds += synced.paused_seconds
        report.proof_seconds += synced.proof_seconds
        if self._spec.engine.prove_weights and not synced.proved:
            raise ConfigError(
                f"The engine ({self._engine.name}) cannot read its weights back. To train without that proof, set "
                "engine.prove_weights=false."
            )
        if synced.repaired:
            self._warn(f"had wrong weights for version {target.number}, and was repaired: {synced.repaired}.")
        self._progressed_at = time.monotonic()
        self._advance(WeightVersion.parse(synced.version), self.verified)
        if self.live != target:
            return False
        began = time.monotonic()
        passed = await self._probe(view.weights, target) and await self._check_cache(target, view.last_flush)
        report.probe_seconds += time.monotonic() - began
        if passed:
            report.version = target.number
            self._advance(self.live, target)
        return True

    async def _load(self, update: Update) -> Synced:
        seconds = self._spec.engine.timeout_s
        loading = keep_trying(lambda: self._engine.sync(update), seconds, on=StoreUnavailable)
        return await self._wait_for(loading, f"load version {update.version.number}", works_asleep=True)

    async def _probe(self, weights: Weights, target: WeightVersion) -> bool:
        """Compare the engine's logprobs with the trainer's. Returns False if another sync overlapped the probe."""
        if weights.probe is None:
            return True
        allowed = probe.tolerance(self.dtype, self._spec.engine.probe_tolerance)
        for _ in range(probe.TRIES):
            scored, version = await self._wait_for(
                self._engine.score(weights.probe.tokens), "answer the probe"
            )
            if version != str(target):
                return False
            if (gap := probe.mean_gap(weights.probe, scored)) <= allowed:
                return True
        why = probe.explain(gap, allowed, first=self.verified is None, proved=self._spec.engine.prove_weights)
        raise WrongWeights(
            f"The engine ({self._engine.name}) failed the probe for version {target.number}, {probe.TRIES} times. "
            + why
        )

    async def _prepare_for_flush(self) -> None:
        """If the next sync will flush, make sure that the cache still holds the tokens which test the flush.

        A run that flushed at its last sync will also flush at its next one.
        """
        if self._producer.report.asleep_at:
            return
        if self._cache and self.verified and self._producer.view.last_flush >= self.verified.number:
            if not (await self._read_status("report its status")).evicts:
                return
            # Running groups evict old KV all the time, so while there are any, the tokens are always sent again.
            work_done = time.monotonic_ns() if self._producer.held else self._producer.report.groups
            with suppress(BadSample):
                await self._wait_for(self._cache.keep_warm(work_done), "answer the check of its cache")

    async def _check_cache(self, version: WeightVersion, last_flush: int) -> bool:
        assert self._cache is not None
        try:
            await self._wait_for(self._cache.check(version, last_flush), "answer the check of its cache")
        # The engine restarted, or dropped the request.
        except BadSample:
            self._advance(None, None)
            self.recheck()
            return False
        return True

    def _warn(self, text: str) -> None:
        self._producer.report.sync_warning = f"The engine ({self._engine.name}) {text}"
        log.warning(self._producer.report.sync_warning)

    async def _tolerate(self, error: Exception) -> None:
        """Pause before another try, and raise `error` once it has lasted one and a half leases.

        That is long enough for a dead run's hold on the server to end, or for the trainer to publish lost weights
        again.
        """
        view = self._producer.view
        if self._refused_since == math.inf:
            log.info(f"Waiting to see whether this lasts: {error}")
        if self._refused_since == math.inf or not view.trainer_live:
            self._refused_since = time.monotonic()
        if time.monotonic() - self._refused_since > 1.5 * view.lease_s:
            raise error
        await anyio.sleep(view.lease_s / 10)

    def _advance(self, live: WeightVersion | None, verified: WeightVersion | None) -> None:
        if (live, verified) != (self.live, self.verified):
            self.live, self.verified = live, verified
            self._changed.notify()

    async def _wait_for(self, call: Awaitable[T], what: str, *, works_asleep: bool = False) -> T:
        """Wait for a call to the engine for any length of time, so long as the engine gets some work done.

        The engine's status shows whether it does. Reading the status also renews this run's hold on a vLLM server.
        """
        seconds = self._spec.engine.timeout_s
        interval = min(self._producer.view.lease_s, seconds) / 5
        remind = Reminder(delay=min(REMINDER_SECONDS, seconds / 2))
        progress, progressed_at = self._status and self._status.progress, time.monotonic()
        answer = asyncio.ensure_future(call)
        try:
            while not (await asyncio.wait([answer], timeout=interval))[0]:
                remind(f"Waiting for the engine ({self._engine.name}) to {what}")
                status = await self._read_status(what)
                if status.asleep and self._producer.view.sleep and not works_asleep:
                    raise _Asleep
                if status.progress != progress:
                    progress, progressed_at = status.progress, time.monotonic()
                elif time.monotonic() - progressed_at > seconds and not answer.done():
                    raise self._stuck(what)
            return answer.result()
        finally:
            answer.cancel()

    async def _read_status(self, waiting_to: str) -> Status:
        with anyio.move_on_after(self._spec.engine.timeout_s):
            return await self._engine.status()
        raise self._stuck(waiting_to)

    def _stuck(self, what: str) -> EngineUnavailable:
        return EngineUnavailable(
            f"The engine ({self._engine.name}) did not {what}, and made no progress for "
            f"engine.timeout_s = {self._spec.engine.timeout_s:g}."
        )
