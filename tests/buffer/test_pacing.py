"""Pacing: the pure function, and then the real buffer and worker around an engine and a trainer that only sleep."""

from statistics import fmean
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from buffer.client import pacing
from buffer.client.connection import RedisConnection
from buffer.client.snapshot import take_snapshot
from buffer.messages import Batch, Lease, Position, Skip
from buffer.policy import lead
from tests.support.rig import RUN, FakeEngine, group_for, open_rig, prompt_at, rules
from trainer.status.diagnosis import diagnose
from trainer.status.display import as_json, as_text

PACED = rules(batch_size=8, bound=8, pace=True)


@pytest.mark.parametrize(
    ("seconds", "groups"),
    [([], 8), ([5], 8), ([20], 24), ([5, 20], 20), ([10**9], 64), ([5] * 15 + [1000], 16)],
)
def test_the_lead_covers_the_groups_that_are_under_way_at_once(seconds, groups):
    assert lead(seconds, 10, PACED) == groups
    assert lead(seconds, 10, rules(batch_size=8, bound=8, pace=False)) == 64


@given(st.lists(st.floats(0, 1e6), max_size=20), st.floats(0, 1e3, allow_subnormal=False), st.integers(0, 9))
def test_the_lead_is_at_least_a_batch_and_within_the_bound(seconds, step, bound):
    assert min(1, bound) * 4 <= lead(seconds, step, rules(batch_size=4, bound=bound, pace=True)) <= bound * 4


@pytest.fixture
def step(monkeypatch):
    """Takes a pacer through a step on a clock of our own, and returns its lead."""
    pacer, clock = pacing.Pacer(PACED), SimpleNamespace(now=0.0, step=0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def step(seconds, group_seconds, replaced=0, evaluates=False):
        clock.step += 1
        group = replace(group_for(Lease("", prompt_at(0), "a", 0, 0)), seconds=group_seconds)
        pacer.took_batch(
            Batch([group] * 8, [Skip(0, "", 0, "zero_variance")] * replaced, Position(clock.step)), 0.0
        )
        clock.now += seconds
        if evaluates:
            pacer.evaluated()
        pacer.published(clock.step)
        return pacer.lead

    return step


def test_the_lead_allows_for_groups_that_are_replaced(step):
    assert [step(10, 5) for _ in range(2)][-1] == 8
    assert [step(10, 5, replaced=24) for _ in range(2)][-1] == 24


def test_an_evaluation_does_not_pass_for_a_slow_step(step):
    assert step(10, 40) == step(300, 40, evaluates=True) == 40


def staleness(batches):
    return fmean(batch.step - 1 - group.start_version for batch in batches for group in batch.groups)


@pytest.mark.slow
async def test_a_generous_bound_is_used_only_while_episodes_are_slow(redis, tmp_path):
    delay, connection = [0.005], RedisConnection(redis.url, RUN, "status")
    async with open_rig(redis.url, tmp_path, rules(60, 4, 8, pace=True), 120, max_turns=1) as rig:
        await rig.add_worker(FakeEngine(lambda _: delay[0]))
        await rig.train(8, 0.5)
        quick = await take_snapshot(connection)
        delay[0] = 2.0
        await rig.train(5, 0.5)
        slow = await take_snapshot(connection)
        delay[0] = 0.005
        await rig.train(20, 0.5)
    await connection.close()
    assert staleness(rig.batches[3:8]) <= 2 and staleness(rig.batches[-3:]) <= 2
    assert quick.lead <= 2 * 4 and slow.lead >= 4 * 4
    assert "Pacing holds work back" in as_text(RUN, quick) and as_json(RUN, quick)["paced_lead"] == quick.lead
    # Even if the trainer were starved, the bound would be blamed only where it is what holds work back.
    starved = replace(
        quick, waiting_s=1000.0, running=[], workers=[replace(w, running=0) for w in quick.workers]
    )
    assert diagnose(starved).kind == "pacing" and "max_staleness_steps" not in diagnose(starved).sentence
    assert diagnose(replace(starved, lead=8 * 4)).kind != "pacing"
