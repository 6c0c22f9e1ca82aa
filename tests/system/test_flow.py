"""Real workers and a real Redis, with engines and environments that misbehave on purpose."""

import math
import time
from collections import Counter

import anyio
import pytest
from msgspec.structs import replace

from buffer.errors import SaltstreamError
from rollout import Step
from rollout.errors import EngineUnavailable
from tests.support.rig import RUN, FakeEngine, eventually, open_rig, rules, ticket_of

ATTEMPTS = Counter()


class Unreliable:
    """Prompt 1 hangs, 2 always raises, 3 gives no reward, and 4 fails just once."""

    def __init__(self, row):
        self.n = row["n"]

    def step(self, action):
        ATTEMPTS[self.n] += 1
        if self.n == 1:
            time.sleep(30)
        if self.n == 2 or (self.n == 4 and ATTEMPTS[4] == 1):
            raise OSError("the sandbox is down")
        return Step(reward=None if self.n == 3 else 1.0, done=True)


async def test_failing_prompts_are_retried_then_skipped_and_never_scored(redis, tmp_path):
    ATTEMPTS.clear()
    env = {"name": f"{__name__}:Unreliable", "timeout_s": 0.3}
    async with open_rig(redis.url, tmp_path, rules(steps=4), env=env) as rig:
        await rig.add_worker(FakeEngine())
        await rig.train()
        assert (await rig.counts())["failed"] == 3 * 3
    rig.assert_rules_held()
    errors = {skip.ticket: skip.error for skip in rig.skipped}
    assert errors.keys() == {1, 2, 3}
    assert "env.timeout_s" in errors[1] and "the sandbox is down" in errors[2] and "not None" in errors[3]
    assert {trajectory.reward for group in rig.groups for trajectory in group.trajectories} == {1.0}
    assert [group.ticket for group in rig.groups if group.unscored] == [4]


class Careless:
    """Its set-up is slow, it has methods named like hooks, and prompt 1 blocks the event loop."""

    def __init__(self, row):
        time.sleep(0.2)
        self.n = row["n"]

    def check_row(self, guess):
        raise NotImplementedError

    async def step(self, action):
        await anyio.sleep(0.05)
        if self.n == 1:
            time.sleep(30)
        return Step(reward=1.0, done=True)


async def test_a_coroutine_that_blocks_costs_no_other_prompt(redis, tmp_path):
    env = {"name": f"{__name__}:Careless", "timeout_s": 0.6}
    async with open_rig(
        redis.url, tmp_path, rules(steps=3, batch_size=4, bound=1, retries=0), env=env
    ) as rig:
        await rig.add_worker(FakeEngine())
        await rig.train()
    rig.assert_rules_held()
    (skip,) = rig.skipped
    assert skip.ticket == 1 and "time.sleep(30)" in skip.error


async def test_a_rejected_group_is_drawn_afresh_and_a_hopeless_prompt_is_skipped(redis, tmp_path):
    class Unlucky(FakeEngine):
        async def generate(self, request):
            reply = await super().generate(request)
            bad = request.seed == self.requests[0].seed or ticket_of(request) == 2
            return replace(reply, logprobs=[math.nan]) if bad else reply

    async with open_rig(redis.url, tmp_path, rules(steps=2, retries=0)) as rig:
        await rig.add_worker(Unlucky())
        await rig.train()
    rig.assert_rules_held()
    assert [skip.ticket for skip in rig.skipped] == [2] and not rig.failures


async def test_a_run_where_everything_fails_stops_with_the_users_traceback(redis, tmp_path):
    with pytest.raises(
        SaltstreamError, match=r'(?s)Nearly every episode fails.*tasks.py", line.*no such column'
    ):
        async with open_rig(redis.url, tmp_path, rules(), env={"name": "tests.support.tasks:Broken"}) as rig:
            await rig.add_worker(FakeEngine())
            await rig.train()


@pytest.mark.parametrize("policy", ["wait", "requeue", "drop"])
async def test_prompts_ten_times_slower_are_trained_on_unless_dropping_is_asked_for(redis, tmp_path, policy):
    engine = FakeEngine(lambda request: 0.2 if ticket_of(request) % 10 == 0 else 0.02)
    async with open_rig(redis.url, tmp_path, rules(steps=20, batch_size=2, bound=2, on_stale=policy)) as rig:
        await rig.add_worker(engine)
        await rig.train(seconds=0.005)
        counts = await rig.counts()
    rig.assert_rules_held()
    slow = [group.ticket for group in rig.groups if group.ticket % 10 == 0]
    if policy == "drop":
        assert 0 in [skip.ticket for skip in rig.skipped if skip.reason == "stale"]
    else:
        assert sorted(slow) == [0, 10, 20, 30] and not rig.skipped
    if policy == "wait":
        assert not counts and len(engine.requests) == 40 * 2 * 2
    else:
        assert engine.aborted and counts["dropped" if policy == "drop" else "requeued"]


async def test_staleness_counts_from_the_start_of_a_trajectory_that_spans_three_versions(redis, tmp_path):
    turns = Counter()

    class Lagging(FakeEngine):
        async def generate(self, request):
            if ticket_of(request) == 0:
                turns[len(request.tokens)] += 1
                version = len(turns) - 1
                await eventually(lambda: int(self.version[-1]) >= version)
                return replace(await super().generate(request), versions=[(f"run:a:{version}", 1)])
            return await super().generate(request)

    async with open_rig(
        redis.url, tmp_path, rules(steps=4, batch_size=1, bound=2), env={"args": {"turns": 3}}
    ) as rig:
        await rig.add_worker(Lagging())
        await rig.train()
    (group,) = rig.batches[2].groups
    assert (group.ticket, group.start_version, group.sequences[0].versions().tolist()) == (0, 0, [0, 1, 2])


async def test_a_silent_workers_prompts_go_to_others_and_its_late_results_are_refused(redis, tmp_path):
    async with open_rig(redis.url, tmp_path, rules(steps=3, lease_s=0.5, retries=0)) as rig:
        engine = FakeEngine(lambda _: 0.6)
        frozen, _ = await rig.add_worker(engine, "frozen")
        await eventually(lambda: engine.open)
        async with frozen._lease_lock:  # no heartbeat gets out, while its episodes run on
            await rig.add_worker(FakeEngine(), "healthy")
            await rig.train()
            await eventually(lambda: not frozen.held)
        assert engine.done and (await rig.counts())["expired"] == 2
    rig.assert_rules_held()
    assert {entry["worker"] for entry in redis.entries(RUN, "groups")} == {"healthy"} and not rig.skipped


class Mortal(FakeEngine):
    down = False

    async def status(self):
        if self.down:
            raise EngineUnavailable("It is down.")
        return await super().status()


@pytest.mark.parametrize("fault", ["dead", "stuck"])
async def test_a_worker_whose_engine_fails_hands_its_work_over_at_no_cost_to_the_prompts(
    redis, tmp_path, fault
):
    settings = rules(steps=3, batch_size=4, lease_s=0.5, retries=0)
    async with open_rig(redis.url, tmp_path, settings, engine={"timeout_s": 0.5}) as rig:
        engine = Mortal(lambda _: 999)
        await rig.add_worker(engine, "unlucky")
        await eventually(lambda: engine.open)
        engine.down = fault == "dead"
        await rig.add_worker(FakeEngine(), "healthy")
        await rig.train()
        if fault == "dead":
            await eventually(lambda: rig.failures)
            assert "Gave up on the engine" in str(rig.failures["unlucky"])
    rig.assert_rules_held()
    assert not rig.skipped and engine.aborted == len(engine.requests)


async def test_an_engine_that_restarts_with_base_weights_is_flushed_and_its_results_are_void(redis, tmp_path):
    async with open_rig(redis.url, tmp_path, rules(steps=4, retries=0)) as rig:
        engine = FakeEngine(lambda _: 0.05)
        await rig.add_worker(engine)
        await rig.train(2)
        await eventually(lambda: engine.open)
        engine.id, engine.version = "restarted", "default"
        await rig.train()
        assert (await rig.counts())["rejected"] >= 1
    rig.assert_rules_held()
    assert engine.syncs.count((2, True)) == 2 and not rig.skipped


async def test_an_engine_that_only_gives_nan_is_counted_and_stops_its_worker(redis, tmp_path):
    class Broken(FakeEngine):
        async def generate(self, request):
            return replace(await super().generate(request), logprobs=[math.nan])

    async with open_rig(redis.url, tmp_path, rules(retries=0)) as rig:
        await rig.add_worker(Broken())
        await eventually(lambda: rig.failures)
        counts = await rig.counts()
    assert "not a finite number" in str(rig.failures["w"])
    assert counts["rejected"] >= 10 and "failed" not in counts and not redis.entries(RUN, "groups")


async def test_no_request_carries_a_salt_ahead_of_its_engine(redis, tmp_path):
    class Watchful(FakeEngine):
        async def generate(self, request):
            assert int(request.salt.rpartition("v")[2]) <= int(self.version.rpartition(":")[2])
            return await super().generate(request)

    async with open_rig(redis.url, tmp_path, rules(steps=20, batch_size=4, bound=3)) as rig:
        quick, slow = Watchful(), Watchful(load_seconds=0.15)
        await rig.add_worker(slow, "slow")
        await rig.train(2)  # alone, so that it generates however the two would race
        await rig.add_worker(quick, "quick")
        await rig.train(seconds=0.05)
    rig.assert_rules_held()
    assert slow.requests and not rig.failures
    assert len(slow.syncs) < len(quick.syncs)  # each engine is at its own version


async def test_an_engine_that_loads_three_seconds_later_makes_half_of_the_groups(redis, tmp_path):
    async with open_rig(redis.url, tmp_path, rules(steps=1, batch_size=8)) as rig:
        await rig.add_worker(FakeEngine(load_seconds=3), "slow")
        await eventually(lambda: redis.client.hexists(f"saltstream:{RUN}:worker:slow", "loading"))
        await rig.add_worker(FakeEngine(), "quick")
        await rig.train()
    assert Counter(group.worker for group in rig.groups) == {"slow": 4, "quick": 4}


async def test_a_late_joiner_loads_the_current_weights_before_it_generates(redis, tmp_path):
    async with open_rig(redis.url, tmp_path, rules(steps=6)) as rig:
        _, early = await rig.add_worker(FakeEngine(), "early")
        await rig.train(3)
        early.cancel()
        late = FakeEngine(load_seconds=0.1)
        await rig.add_worker(late, "late")
        await rig.train()
    assert late.syncs[0] == (3, True) and late.requests[0].salt == "rig:a:v3"


async def test_a_worker_obeys_only_a_finish_written_after_it_joined(redis, tmp_path):
    async with open_rig(redis.url, tmp_path, rules(steps=1, lease_s=0.5)) as rig:
        await rig.add_worker(FakeEngine(), "present")
        await rig.train()
        await rig.consumer.finish()
        await rig.add_worker(FakeEngine(), "afterwards")
        await anyio.sleep(0.7)
        assert [worker.report.name for worker in (await rig.consumer.overview()).workers] == ["afterwards"]
