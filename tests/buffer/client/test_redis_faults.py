import asyncio
import sys
import tempfile
from functools import partial
from pathlib import Path

import anyio
import pytest

from buffer.client.connection import REPLY_SECONDS, RedisConnection, check_server
from buffer.client.consumer import Consumer
from buffer.errors import ConfigError, Replaced
from buffer.messages import Position, Prompt, Weights
from buffer.waiting import in_background
from tests.support.rig import RUN, FakeEngine, eventually, group_for, open_rig, prompt_at, rules
from tests.support.servers import Process, RedisServer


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


EVALUATION = [Prompt(-n, str(n), 0, "{}") for n in (1, 2, 3)]


@pytest.mark.parametrize("fate", ["finishes", "dies"])
@pytest.mark.parametrize("work", ["training", "evaluation"])
async def test_any_one_key_can_be_deleted_while_a_worker_holds_leases(sides, redis, work, fate):
    async def play(worker, leases):
        for lease in leases:
            await worker.commit(lease, group_for(lease))

    async def serve(worker):
        while True:
            await worker.beat()
            redis.client.delete(f"saltstream:{RUN}:shares")  # a new round, in which it must have every slot
            await play(worker, (await worker.claim("a", 1, 9)).leases)

    async def prepare():
        """Leaves tickets in every state: trained, buffered, in flight and waiting."""
        redis.client.flushall()
        trainer, worker = await sides.trainer(steps=3, bound=1), await sides.worker()
        first = (await worker.claim("a", 0, 3)).leases
        await play(worker, first)
        await trainer.next_batch()
        await trainer.publish(Weights("a", 1, "path"))
        if work == "evaluation":
            scores = asyncio.ensure_future(trainer.evaluate(EVALUATION))
            await eventually(lambda: redis.client.exists(f"saltstream:{RUN}:eval_pending"))
        held = (await worker.claim("a", 1, 2)).leases
        trainer.connection.wait = lambda *_: anyio.sleep(0.005)  # a deletion wakes nobody, so poll
        redis.client.xadd(f"saltstream:{RUN}:evals", {"wakes": "the wait that has begun"})
        return trainer, worker, held, scores if work == "evaluation" else None

    _, _, _, scores = await prepare()
    keys = [key.split(":", 2)[2] for key in redis.client.keys("*")]
    if scores:
        scores.cancel()
    assert {"leases:w", "workers", "ready", "ticket:3"} <= set(keys)
    for key in keys:
        trainer, worker, held, scores = await prepare()
        redis.client.delete(
            *redis.client.keys(f"saltstream:{RUN}:{key.partition('-')[0]}" + "-*" * ("-" in key))
        )
        if fate == "dies":
            redis.client.zadd(f"saltstream:{RUN}:workers", {"w": 0}, xx=True)
            worker = await sides.worker("next", engine="w")
        else:
            await worker.beat()
            await play(worker, [lease for lease in held if not worker.held[lease.id].cancel_called])
        with anyio.move_on_after(10) as deadline:
            async with in_background(partial(serve, worker)):
                if scores:
                    assert [len(score.rewards) for score in await scores] == [2, 2, 2], key
                batches = [await trainer.next_batch() for _ in range(2)]
        assert not deadline.cancelled_caught, f"the run hangs without {key}"
        assert sorted(group.ticket for batch in batches for group in batch.groups) == [2, 3, 4, 5], key


async def test_a_real_worker_goes_on_after_its_leases_are_deleted(redis, tmp_path, caplog):
    async with open_rig(redis.url, tmp_path, rules(steps=2, lease_s=1)) as rig:
        engine = FakeEngine(lambda _: 999)
        await rig.add_worker(engine)
        await eventually(lambda: engine.open == 4)
        engine.delay = lambda _: 0
        assert redis.client.delete(f"saltstream:{RUN}:leases:w")
        await rig.train()
    rig.assert_rules_held()
    assert "Redis has lost the leases" in caplog.text and not rig.skipped


async def train_through(url, folder):
    async with open_rig(url, folder, rules(steps=2), seconds=20) as rig:
        await rig.consumer.connection.connect(1)
        await rig.add_worker(FakeEngine())
        await rig.train()
    rig.assert_rules_held()


async def test_options_in_the_url_that_are_meant_for_another_client_are_ignored(redis, tmp_path, caplog):
    caplog.set_level("INFO")
    await train_through(f"{redis.url}?decode_responses=True&db=1&protocol=3&max_connections=1", tmp_path)
    assert "Ignoring decode_responses, protocol, max_connections" in caplog.text
    assert list(redis.client.info("keyspace")) == ["db1"]


@pytest.mark.parametrize("option", ["colour=red", "socket_timeout=soon", "ssl_cert_reqs=none"])
def test_an_option_in_the_url_that_cannot_work_is_named(option):
    with pytest.raises(ConfigError, match=f"The option {option.partition('=')[0]} of the Redis URL"):
        RedisConnection(f"redis://127.0.0.1:1?{option}", RUN, "worker")


def url_for_user(redis, *rules):
    redis.client.execute_command("ACL SETUSER limited reset on >secret", *rules)
    return redis.url.replace("//", "//limited:secret@")


async def test_a_user_without_dangerous_commands_trains_and_repairs_unchecked(redis, tmp_path, caplog):
    url = url_for_user(redis, "~saltstream:*", "+@all", "-@dangerous")
    async with open_rig(url, tmp_path, rules(steps=4, lease_s=1)) as rig:
        await rig.consumer.connection.connect(1)
        await rig.add_worker(FakeEngine())
        await rig.train(2)
        flush(redis)
        await rig.train()
        assert await rig.consumer.connection.runs() == [RUN]
    rig.assert_rules_held()
    assert "does not let this user run INFO, so it goes unchecked" in caplog.text


@pytest.mark.parametrize("rights", ["~* +@all -@scripting", "~* +@all -@stream", "~other:* +@all"])
async def test_a_user_with_too_few_rights_is_told_which_to_grant(redis, tmp_path, rights):
    with pytest.raises(ConfigError, match=r"denied access .* ~saltstream:\* \+@all -@dangerous"):
        await train_through(url_for_user(redis, *rights.split()), tmp_path)


async def test_a_failover_that_leaves_the_old_sockets_open_is_followed(tmp_path):
    """The address is a link to a Unix socket. Like a DNS name, it moves without closing any connection."""
    with tempfile.TemporaryDirectory() as short:  # a socket's path has a limit on its length
        old, new = (RedisServer(tmp_path, "--unixsocket", f"{short}/{name}") for name in ("old", "new"))
        address = Path(short, "primary")
        address.symlink_to("old")
        try:
            async with open_rig(f"unix://{address}", tmp_path, rules(steps=6, bound=1, lease_s=1)) as rig:
                await rig.add_worker(FakeEngine())
                await rig.train(3)
                await eventually(lambda: old.client.info()["blocked_clients"])
                address.unlink()
                address.symlink_to("new")
                old.client.replicaof("127.0.0.1", new.port)
                await rig.train()
            assert new.client.hget(f"saltstream:{RUN}:run", "version") == "6"
        finally:
            old.stop()
            new.stop()
    rig.assert_rules_held()
    assert not rig.failures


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
