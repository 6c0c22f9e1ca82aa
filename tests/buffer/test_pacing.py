"""Pacing: the pure function, and then the real buffer and worker around an engine and a trainer that only sleep."""

from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from buffer.client.connection import RedisConnection
from buffer.client.snapshot import take_snapshot
from buffer.policy import lead
from tests.support.rig import RUN, FakeEngine, open_rig, rules
from trainer.status.display import as_json, as_text

PACED = rules(batch_size=8, bound=8, pace=True)


@pytest.mark.parametrize(("seconds", "groups"), [([], 8), ([5], 8), ([20], 24), ([5, 20], 20), ([10**9], 64)])
def test_the_lead_covers_the_groups_that_are_under_way_at_once(seconds, groups):
    assert lead(seconds, 10, PACED) == groups
    assert lead(seconds, 10, rules(batch_size=8, bound=8, pace=False)) == 64


@given(st.lists(st.floats(0, 1e6), max_size=20), st.floats(0, 1e3, allow_subnormal=False), st.integers(0, 9))
def test_the_lead_is_at_least_a_batch_and_within_the_bound(seconds, step, bound):
    assert min(1, bound) * 4 <= lead(seconds, step, rules(batch_size=4, bound=bound, pace=True)) <= bound * 4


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
    assert "max_staleness_steps" not in as_text(RUN, quick)
