import asyncio
import sys

import anyio
import pytest

from buffer.client.connection import REPLY_SECONDS, RedisConnection, check_server
from buffer.client.consumer import Consumer
from buffer.errors import ConfigError, Replaced
from buffer.messages import Position, Weights
from tests.support.rig import RUN, FakeEngine, eventually, group_for, open_rig, prompt_at, rules
from tests.support.servers import Process


def flush(redis):
    redis.client.flushall()


def restart_empty(redis):
    redis.stop()
    redis.start()


def restart_from_snapshot(redis):
    restart_empty(redis)  # it finds the snapshot that the test saved


def cut_connections(redis):
    redis.client.client_kill_filter(_type="normal")


def evict(redis):
    redis.client.delete(*redis.client.keys(f"saltstream:{RUN}:t*"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (flush, "Redis came back empty"),
        (restart_empty, "Redis came back empty"),
        (restart_from_snapshot, "Redis came back with older data"),
        (evict, "Redis has lost"),
        (cut_connections, ""),
    ],
)
async def test_the_run_carries_on_when_redis_loses_data(redis, tmp_path, caplog, fault, message):
    async with open_rig(redis.url, tmp_path, rules(steps=15, bound=2, lease_s=2)) as rig:
        await rig.add_worker(FakeEngine())
        await rig.train(2)
        if fault is restart_from_snapshot:
            redis.client.save()
        for _ in range(2):
            await rig.train(4)
            fault(redis)
        await rig.train()
    rig.assert_rules_held()
    assert message in caplog.text and not rig.failures and not rig.skipped


async def test_a_full_redis_is_named_and_the_run_goes_on_once_it_has_room(redis, tmp_path, caplog):
    caplog.set_level("INFO")
    async with open_rig(redis.url, tmp_path, rules(bound=1)) as rig:
        await rig.add_worker(FakeEngine())
        await rig.train(2)
        redis.client.config_set("maxmemory", 1)
        training = asyncio.ensure_future(rig.train())
        await eventually(lambda: "is full. Raise its maxmemory" in caplog.text)
        redis.client.config_set("maxmemory", 0)
        await training
    rig.assert_rules_held()


async def test_a_read_that_blocks_for_over_five_seconds_is_no_error(redis):
    connection = RedisConnection(redis.url, RUN, "worker")
    await connection.connect(1)
    connections = redis.client.info()["total_connections_received"]
    await connection.wait({"quiet": "0-0"}, 5.5)
    await connection.info()
    assert redis.client.info()["total_connections_received"] == connections
    await connection.close()


async def test_leases_from_a_lost_reply_are_given_back(sides):
    await sides.trainer()
    worker = await sides.worker()
    await worker.claim("a", 0, 2)
    worker.held.clear()
    await worker.beat()
    assert [lease.prompt.ticket for lease in (await worker.claim("a", 0, 2)).leases] == [0, 1]


async def test_an_evicting_policy_and_an_old_version_are_refused_at_start(redis):
    redis.client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", "1gb")
    connection = RedisConnection(redis.url, RUN, "trainer")
    with pytest.raises(ConfigError, match="maxmemory-policy allkeys-lru"):
        await connection.connect(1)
    await connection.close()
    with pytest.raises(ConfigError, match="version 5.0.7"):
        check_server({"redis_version": "5.0.7"}, "here")


async def test_a_second_trainer_is_refused_while_the_first_lives(sides):
    first = await sides.trainer(lease_s=1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(first.keep_alive)
        with pytest.raises(ConfigError, match="already has a live trainer"):
            await sides.trainer(home="elsewhere")
        tasks.cancel_scope.cancel()
    await first.publish(Weights("a", 1, "path"))


async def test_a_frozen_trainer_that_wakes_up_cannot_write(sides, redis):
    frozen = await sides.trainer(lease_s=0.5)
    await sides.trainer(home="elsewhere", lineage="b")
    with pytest.raises(Replaced):
        await frozen.publish(Weights("a", 1, "path"))
    assert "weight_version" not in [event["type"] for event in redis.entries(RUN, "events")]


async def test_a_trainer_replaced_while_starting_cannot_take_the_run_back(sides, redis):
    frozen = Consumer(redis.url, RUN, rules(), prompt_at)
    await frozen.acquire("here")
    successor = await sides.trainer()
    for _ in range(2):
        with pytest.raises(Replaced):
            await frozen.overview()
    await frozen.close()
    await successor.publish(Weights("a", 1, "path"))


async def test_a_rollback_keeps_the_groups_whose_versions_are_in_the_checkpoints_history(sides):
    trainer, worker = await sides.trainer(batch_size=1, bound=3), await sides.worker()
    leases = (await worker.claim("a", 0, 4)).leases
    positions = []
    for version, lease in enumerate(leases[:3]):
        await worker.commit(lease, group_for(lease, end_version=version))
        positions.append((await trainer.next_batch()).position)
        await trainer.publish(Weights("a", version + 1, "path"))
        if version == 0:
            await trainer.checkpointed(1)

    resumed = await sides.trainer(lineage="b", position=positions[0], batch_size=1, bound=3)
    assert not await worker.commit(leases[3], group_for(leases[3]))
    assert [group.salt for group in (await resumed.next_batch()).groups] == [leases[1].id]
    again = (await worker.claim("b", 1, 2)).leases
    assert [(lease.prompt.ticket, lease.lineage) for lease in again] == [(2, "b"), (3, "b")]


async def test_a_resume_without_a_rollback_keeps_the_groups_in_flight(sides):
    await sides.trainer()
    worker = await sides.worker()
    lease, _ = (await worker.claim("a", 0, 2)).leases
    await sides.trainer()
    assert await worker.commit(lease, group_for(lease))


async def test_a_new_run_under_an_old_name_inherits_nothing(sides, redis):
    await sides.trainer(batch_size=1)
    worker = await sides.worker()
    (lease,) = (await worker.claim("a", 0, 1)).leases
    await worker.commit(lease, group_for(lease))
    new = Consumer(redis.url, RUN, rules(batch_size=1), prompt_at)
    await new.acquire("here")
    assert await new.start("another", "{}", Weights("b", 0, "path"), Position()) == 0
    assert not redis.entries(RUN, "groups") and not redis.client.keys("*:tokens:*")
    await new.close()


READ_FROM_FROZEN = """
import os, signal, sys, anyio
from buffer.client.connection import RedisConnection

async def main():
    link = RedisConnection(sys.argv[1], "run", "trainer")
    await link.fetch(["key"])
    os.kill(int(sys.argv[2]), signal.SIGSTOP)
    with anyio.move_on_after(0.3) as scope:
        await link.fetch(["key"])
    await link.close()
    print("cancelled", scope.cancelled_caught)

anyio.run(main)
"""


def test_reading_from_a_frozen_redis_does_not_hold_up_the_exit(redis, tmp_path):
    reader = Process(
        [sys.executable, "-c", READ_FROM_FROZEN, redis.url, redis.process.popen.pid], tmp_path / "log"
    )
    try:
        assert reader.wait(seconds=REPLY_SECONDS / 2) == "cancelled True\n"
    finally:
        reader.kill()
