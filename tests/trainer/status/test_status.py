"""`buffer.status`, on real workers and Redis, with one part of the run slowed down at a time."""

import json
import time
from contextlib import asynccontextmanager

import anyio
import pytest

from buffer.client.connection import RedisConnection
from buffer.client.snapshot import take_snapshot
from buffer.messages import DecodedTrajectory, Piece
from tests.support.rig import RUN, FakeEngine, eventually, open_rig, rules, ticket_of
from trainer.status.diagnosis import SHORTEST_SLOW_SECONDS, SLOW
from trainer.status.display import as_json, as_text


@asynccontextmanager
async def watched(redis, folder, bound=2, engine_s=0.001, trainer_s=0.0, slow_ticket=None, **spec):
    """Yields the rig as it trains, and a function that takes a snapshot."""
    connection = RedisConnection(redis.url, RUN, "status")
    try:
        async with open_rig(redis.url, folder, rules(200, 4, bound), **spec) as rig:
            await rig.add_worker(FakeEngine(lambda r: 60 if ticket_of(r) == slow_ticket else engine_s))
            rig.tasks.start_soon(rig.train, None, trainer_s)
            yield rig, lambda: take_snapshot(connection)
    finally:
        await connection.close()


@pytest.mark.parametrize(
    ("slowed", "kind", "setting"),
    [
        ({"engine_s": 0.3}, "generation", "engine.urls"),
        ({"engine_s": 0.15, "bound": 0}, "generation", "engine.urls"),
        ({"engine_s": 0.02, "env": {"args": {"pause": 0.3}}}, "environment", "in the task's code"),
        ({"trainer_s": 0.3}, "training", "trainer.micro_batch_tokens"),
        ({"trainer_s": 1.0, "bound": 0}, "training", "torchrun"),
        ({"engine_s": 0.1, "trainer_s": 0.2, "bound": 0}, "staleness_bound", "max_staleness_steps from 0"),
    ],
)
async def test_it_names_the_side_that_was_slowed_down(redis, tmp_path, slowed, kind, setting):
    async with watched(redis, tmp_path, **slowed) as (rig, snapshot):
        await eventually(lambda: len(rig.batches) >= 7)
        state = as_json(RUN, run := await snapshot())
        await eventually(lambda: len(rig.batches) >= run.taken)
    newest = rig.batches[run.taken - 1]
    assert state["staleness"] == max(newest.step - 1 - group.start_version for group in newest.groups)
    assert state["bottleneck"]["kind"] == kind and setting in state["bottleneck"]["sentence"]
    (worker,) = state["workers"]
    assert worker["engine"] == "fake" and worker["tokens_per_second"] > 0 and worker["heartbeat_age_s"] < 3
    assert state["step"] >= 7 and state["step"] - 1 <= state["version"] <= state["step"]
    assert 0 <= state["staleness"] <= state["max_staleness_steps"]
    assert state["staleness"] or not slowed.get("bound", "trainer_s" in slowed)


@pytest.mark.parametrize("bound", [0, 2])
async def test_it_names_an_environment_that_sleeps_for_most_of_a_group(redis, tmp_path, bound):
    env = {"name": f"{__name__}:sleepy", "args": {"seconds": 0.2}}
    async with watched(redis, tmp_path, bound, engine_s=0.05, env=env) as (rig, snapshot):
        await eventually(lambda: len(rig.batches) >= 7)
        text = as_text(RUN, await snapshot())
    assert "The environment limits the run" in text and "add engines" not in text


def sleepy(completion, row, seconds):
    time.sleep(seconds)
    return 0.0


@pytest.mark.parametrize("bound", [0, 2])
async def test_it_names_the_one_episode_that_the_trainer_waits_for(redis, tmp_path, bound):
    async with watched(redis, tmp_path, bound, 0.01, slow_ticket=17) as (rig, snapshot):
        await eventually(lambda: len(rig.batches) >= 4)
        await anyio.sleep(1.5)
        state = as_json(RUN, await snapshot())
    assert (
        state["bottleneck"]["kind"] == "slow_group"
        and "prompt 17 on worker w" in state["bottleneck"]["sentence"]
    )
    assert state["in_flight"] == 1 and state["buffered"] == 4 * bound + 3


def _has_stalled(run):
    """Whether the trainer's wait dominates, and a whole batch of groups has run long enough to count as slow."""
    slow = max(SHORTEST_SLOW_SECONDS, SLOW * max(group.seconds for group in run.recent_groups))
    waited = (run.waiting_s or 0) > sum(step.seconds for step in run.recent_steps)
    return waited and sum(group.seconds > slow for group in run.running) >= run.batch_size


async def test_an_engine_that_stalls_for_everyone_is_not_blamed_on_a_group(redis, tmp_path):
    connection = RedisConnection(redis.url, RUN, "status")
    async with open_rig(redis.url, tmp_path, rules(200, 4, 1)) as rig:
        assert "No worker is alive" in as_text(RUN, await take_snapshot(connection))
        await rig.add_worker(FakeEngine(lambda request: 60 if ticket_of(request) >= 24 else 0.01))
        await rig.train(6)
        # The stall has to outlast the steps before it, however long those took on this machine.
        while not _has_stalled(run := await take_snapshot(connection)):
            await anyio.sleep(0.1)
        # Which of the two it is follows from how the earlier groups spent their few milliseconds.
        assert as_json(RUN, run)["bottleneck"]["kind"] in ("generation", "environment")
    await connection.close()


async def test_a_finished_run_that_is_being_extended_is_starting(redis, tmp_path):
    async with watched(redis, tmp_path) as (rig, snapshot):
        await eventually(lambda: rig.batches)
        redis.client.hset(f"saltstream:{RUN}:run", mapping={"finished": "1-0", "restored": 1})
        state = as_json(RUN, await snapshot())
    assert state["bottleneck"]["kind"] == "starting" and not state["finished"]


async def test_a_conversation_shows_its_salt_its_sync_and_no_control_character(redis, tmp_path):
    reply = "\x1b[2J\x07gone\rover\u202e\nRecent errors"
    pieces = [Piece("prompt", "How many?"), Piece("model", "It is", 3), Piece("model", reply, 4)]
    async with watched(redis, tmp_path, trainer_s=9) as (rig, snapshot):
        await rig.consumer.show(
            DecodedTrajectory(5, "id\n\x1b", "run:a:v3", 3, 0.5, [0.5, 1.0], "done", pieces)
        )
        text = as_text(RUN, await snapshot())
    assert text.replace("\n", "").isprintable()
    assert text.split("\n")[-6:] == [
        "Salt run:a:v3. Reward 0.5; its group's: 0.5 1",
        "       prompt | How many?",
        "     model v3 | It is",
        "  -- the weights changed from version 3 to 4 --",
        r"     model v4 | \x1b[2J\x07gone\rover\u202e",
        "              | Recent errors",
    ]


async def test_the_command_lists_errors_writes_nothing_and_watches_until_the_end(redis, tmp_path, start):
    def status(*flags, run=RUN):
        return start("buffer.status", "--redis", redis.url, "--run", run, *flags)

    async with open_rig(redis.url, tmp_path, rules(9, 1), env={"name": "tests.support.tasks:Broken"}) as rig:
        _, scope = await rig.add_worker(FakeEngine())
        await eventually(lambda: redis.entries(RUN, "errors"))
        scope.cancel()
        watching = status("--watch", "--json")
        await eventually(lambda: watching.output)
        await rig.consumer.finish()
    states = [json.loads(line) for line in watching.wait().splitlines()]
    assert not states[0]["finished"] and states[-1]["bottleneck"]["kind"] == "finished"

    changes = redis.client.info("persistence")["rdb_changes_since_last_save"]
    assert "prompt 0, failed: " in (text := status().wait()) and "no such column" in text
    assert f"one of its runs: {RUN}" in status(run="typo").wait(code=2)
    assert redis.client.info("persistence")["rdb_changes_since_last_save"] == changes
    redis.stop()
    assert "Cannot reach Redis" in (text := status().wait(code=2)) and "Traceback" not in text


async def test_a_task_that_is_down_is_not_blamed_on_the_engine(redis, tmp_path):
    async with watched(redis, tmp_path, 0, 0.01, slow_ticket=4) as (rig, snapshot):
        await eventually(lambda: rig.batches)
        await anyio.sleep(0.5)
        producer, _ = await rig.add_worker(FakeEngine(), "other")
        await producer.note_error("outage", "", "Waiting for the task")
        await anyio.sleep(0.01)
        assert "The task is down" in as_text(RUN, await snapshot())
