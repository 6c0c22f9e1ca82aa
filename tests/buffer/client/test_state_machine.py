"""Random histories against the real scripts in a real Redis: the rules hold, and the run can always end."""

import asyncio
import hashlib
import sys
from collections import Counter

import pytest
import redis as redis_py
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from msgspec.structs import replace

from buffer import policy
from buffer.client import connection
from buffer.client.consumer import Consumer
from buffer.client.producer import Producer
from buffer.messages import Position, Weights
from tests.support.rig import RUN, group_for, prompt_at, rules

STEPS = 8
KEY = f"saltstream:{RUN}:"
WORKERS = st.integers(0, 1)
PICK = st.integers(0, 50)


class Machine(RuleBasedStateMachine):
    """A version's weights are modelled as the list of lineages that made each version up to it."""

    def __init__(self, url):
        super().__init__()
        self.url, self.runner, self.raw = url, asyncio.Runner(), redis_py.from_url(url)
        self.run = self.runner.run
        self.raw.flushall()
        self.trainer, self.workers = None, []

    @initialize(
        size=st.integers(1, 2),
        bound=st.integers(0, 3),
        on_stale=st.sampled_from(["wait", "wait", "requeue", "drop"]),
    )
    def begin(self, size, bound, on_stale):
        self.settings = rules(STEPS, size, bound, on_stale, lease_s=600, retries=1)
        self.size, self.bound, self.on_stale = size, bound, on_stale
        self.lineage, self.weights, self.batches = 10, ["initial"], []
        self.checkpoint = (Position(), ["initial"], [])
        self.leases, self.void, self.made_by = [], set(), {}
        self.disturbed, self.snapshot = False, None
        self.workers = [Producer(self.url, RUN, f"w{n}") for n in range(2)]
        self.engines = [None, None]
        self.open(Position())
        for worker in range(2):
            self.sync(worker)

    def open(self, position):
        if self.trainer:
            self.run(self.trainer.connection.close())
        self.trainer = Consumer(self.url, RUN, self.settings, prompt_at)
        self.run(self.trainer.acquire("here"))
        self.run(self.trainer.start("run", "{}", Weights(str(self.lineage), position.step, "path"), position))

    @property
    def version(self):
        return len(self.weights) - 1

    @rule(worker=WORKERS)
    def sync(self, worker):
        self.engines[worker] = (str(self.lineage), list(self.weights))

    @rule(worker=WORKERS, want=st.integers(1, 8))
    def claim(self, worker, want):
        producer, (lineage, weights) = self.workers[worker], self.engines[worker]
        producer.engine_id = f"e{worker}"
        self.run(producer.beat())
        self.raw.hset(KEY + "shares", "until", 0)  # the moment for which a share is kept has passed
        leases = self.run(producer.claim(lineage, len(weights) - 1, want)).leases
        if leases:
            taken = int(self.raw.hget(KEY + "run", "taken"))
            admitted = taken * self.size + self.raw.zcard(KEY + "ready") + self.raw.zcard(KEY + "running")
            assert admitted <= min(len(weights) + self.bound, STEPS) * self.size
        self.leases += [(worker, lease) for lease in leases]

    @precondition(lambda self: self.leases)
    @rule(pick=PICK, times=st.integers(1, 2))
    def complete(self, pick, times=1):
        worker, lease = self.leases.pop(pick % len(self.leases))
        lineage, weights = self.engines[worker]
        if lineage != lease.lineage:  # the reply would carry a foreign label
            return self.run(self.workers[worker].give_back(lease.id, "rejected"))
        self.made_by[lease.id] = weights
        for _ in range(times):
            accepted = self.run(self.workers[worker].commit(lease, group_for(lease, len(weights) - 1)))
            assert not (accepted and lease.id in self.void), "a lost lease was honoured"

    @precondition(lambda self: self.leases)
    @rule(pick=PICK, kind=st.sampled_from(["failed", "returned"]))
    def fail(self, pick, kind):
        worker, lease = self.leases[pick % len(self.leases)]  # it stays listed, to be completed late
        self.run(self.workers[worker].give_back(lease.id, kind, "oops"))
        self.void.add(lease.id)

    @rule(worker=WORKERS)
    def expire(self, worker):
        self.raw.zadd(KEY + "workers", {f"w{worker}": 0}, xx=True)
        self.void |= {lease.id for owner, lease in self.leases if owner == worker}

    @precondition(lambda self: len(self.batches) < min(STEPS, self.version + 2))
    @rule()
    def take(self):
        if batch := self.run(self.trainer.try_batch()):
            self.batches.append(batch)
            assert len(batch.groups) == self.size
            for group in batch.groups:
                assert 0 <= batch.step - 1 - group.start_version <= self.bound
                made_by = self.made_by[group.salt]
                assert made_by == self.weights[: len(made_by)], (
                    "a group from a rolled-back history was trained on"
                )

    @precondition(lambda self: len(self.batches) > self.version)
    @rule(save=st.booleans())
    def publish(self, save=False):
        self.weights.append(self.lineage)
        self.run(self.trainer.publish(Weights(str(self.lineage), self.version, "path")))
        if save:
            self.checkpoint = (
                self.batches[self.version - 1].position,
                list(self.weights),
                self.batches[: self.version],
            )
            self.run(self.trainer.checkpointed(self.version))

    @rule(finish=st.integers(1, 3), rounds=st.integers(1, 3))
    def hurry(self, finish, rounds=1):
        """Move the run on with the newest groups, which leaves the older ones straggling."""
        for _ in range(rounds):
            for worker in range(2):
                self.sync(worker)
                self.claim(worker, 100)
            for _ in range(min(finish, len(self.leases))):
                self.complete(-1)
            if len(self.batches) < min(STEPS, self.version + 2):
                self.take()
            if len(self.batches) > self.version:
                self.publish()

    @rule()
    def crash_and_resume(self):
        position, weights, batches = self.checkpoint
        self.lineage += self.version > position.step
        self.weights, self.batches, self.disturbed = list(weights), list(batches), True
        self.open(position)

    @rule()
    def save_redis(self):
        self.snapshot = {key: self.raw.dump(key) for key in self.raw.keys()}  # noqa: SIM118

    @rule(empty=st.booleans())
    def lose_redis(self, empty):
        self.raw.flushall()
        for key, value in ({} if empty else self.snapshot or {}).items():
            self.raw.restore(key, 0, value)
        self.disturbed = True
        self.void.clear()  # an old snapshot may hold them again, which is harmless

    def finish(self):
        for _ in range(6 * STEPS):
            if self.version < STEPS:
                self.hurry(finish=100)
        assert self.version == STEPS, "the run is stuck"
        tickets = sorted(item.ticket for batch in self.batches for item in batch.groups + batch.skipped)
        assert tickets == list(range(self.batches[-1].position.next_ticket))
        entries = [fields for _, fields in self.raw.xrange(KEY + "prompts")]
        late = Counter(entry[b"ticket"] for entry in entries if entry[b"reason"] == b"late")
        if not self.disturbed:
            assert max(late.values(), default=0) <= (self.on_stale == "requeue"), "work was discarded"
        self.run(self.trainer.finish())
        assert not [key for key in self.raw.keys(KEY + "t*") if self.raw.ttl(key) < 0], (
            "tokens or tickets leaked"
        )

    def teardown(self):
        try:
            if self.trainer and not sys.exception():
                self.trainer._rules = replace(
                    self.settings, redis=replace(self.settings.redis, lease_s=0.001)
                )
                self.finish()
        finally:
            for side in filter(None, [self.trainer, *self.workers]):
                self.run(side.connection.close())
            self.runner.close()
            self.raw.close()


def explore(redis, examples, **options):
    chosen = settings(max_examples=examples, stateful_step_count=30, report_multiple_bugs=False, **options)
    run_state_machine_as_test(lambda: Machine(redis.url), settings=chosen)


def test_the_rules_hold_in_any_history(redis):
    explore(redis, 100)


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_the_rules_hold_in_many_more_histories(redis):
    explore(redis, 3000)


@pytest.mark.soak
def test_it_fails_without_the_look_ahead(redis, monkeypatch):
    monkeypatch.setattr(policy, "_fit", lambda *_: True)
    with pytest.raises(AssertionError, match="work was discarded"):
        explore(redis, 1000, phases=[Phase.generate])


@pytest.mark.soak
def test_it_fails_without_the_lease_check(redis, monkeypatch):
    original = connection.RedisConnection.__init__

    def without_the_check(self, *args):
        original(self, *args)
        self._script = self._script.replace("if ticket.lease ~= a.lease then", "if not ticket.lease then")
        self._sha = hashlib.sha1(self._script.encode()).hexdigest()

    monkeypatch.setattr(connection.RedisConnection, "__init__", without_the_check)
    with pytest.raises(AssertionError, match="a lost lease was honoured"):
        explore(redis, 1000, phases=[Phase.generate])
