import asyncio

import anyio
import pytest

from buffer.messages import Weights
from tests.support.rig import RUN, group_for


async def claim(worker, version=0, want=100, lineage="a"):
    return (await worker.claim(lineage, version, want)).leases


def tickets(items):
    return [getattr(item, "prompt", item).ticket for item in items]


@pytest.mark.parametrize(("bound", "steps", "admitted"), [(0, 9, 3), (2, 9, 9), (5, 2, 6)])
async def test_admission_stops_at_the_bound_and_at_the_runs_end(sides, bound, steps, admitted):
    await sides.trainer(batch_size=3, bound=bound, steps=steps)
    worker = await sides.worker()
    claims = await asyncio.gather(*(claim(worker, want=2) for _ in range(10)))
    assert sorted(ticket for leases in claims for ticket in tickets(leases)) == list(range(admitted))


async def test_a_taken_group_keeps_its_slot_until_the_engine_has_the_next_version(sides):
    trainer, worker = await sides.trainer(), await sides.worker()
    for lease in await claim(worker):
        await worker.commit(lease, group_for(lease))
    await trainer.next_batch()
    assert await claim(worker) == await claim(worker, version=1) == []
    await trainer.publish(Weights("a", 1, "path"))
    assert await claim(worker) == await claim(worker, 1, lineage="other") == []
    assert tickets(await claim(worker, version=1)) == [2, 3]


async def test_a_returned_prompt_is_issued_before_new_ones(sides):
    await sides.trainer(bound=3)
    worker = await sides.worker()
    await worker.give_back((await claim(worker, want=3))[1].id)
    assert tickets(await claim(worker, want=2)) == [1, 3]


async def test_batches_take_the_oldest_start_version_first(sides):
    trainer, worker = await sides.trainer(batch_size=1, bound=3), await sides.worker()
    first, slow = await claim(worker, want=2)
    await worker.commit(first, group_for(first))
    await trainer.next_batch()
    await trainer.publish(Weights("a", 1, "path"))
    (quick,) = await claim(worker, version=1, want=1)
    for lease in (quick, slow):
        await worker.commit(lease, group_for(lease))
    assert tickets((await trainer.next_batch()).groups) == tickets([slow])


@pytest.mark.parametrize("policy", ["requeue", "drop"])
async def test_the_filter_frees_a_late_groups_slot_and_refuses_its_result(sides, policy):
    trainer, worker = await sides.trainer(batch_size=1, bound=1, on_stale=policy), await sides.worker()
    late, lease = await claim(worker)
    for version in (1, 2):
        await worker.commit(lease, group_for(lease))
        await trainer.next_batch()
        await trainer.publish(Weights("a", version, "path"))
        (lease,) = await claim(worker, version)
    assert await trainer.try_batch() is None
    assert not await worker.commit(late, group_for(late))
    (again,) = await claim(worker, version=2)
    assert (again.prompt == late.prompt) == (policy == "requeue")


async def test_a_repeated_commit_adds_one_group(sides, redis):
    trainer, worker = await sides.trainer(), await sides.worker()
    lease, _ = await claim(worker)
    assert await worker.commit(lease, group_for(lease))
    assert await worker.commit(lease, group_for(lease))
    await worker.give_back(lease.id)
    (entry,) = redis.entries(RUN, "groups")
    assert redis.client.ttl(entry["key"]) == -1
    assert await trainer.try_batch() is None


async def test_new_slots_are_shared_among_engines_and_then_among_their_workers(sides):
    await sides.trainer(batch_size=8)
    workers = [
        await sides.worker(name, engine) for name, engine in (("a", "one"), ("b", "one"), ("c", "two"))
    ]
    assert [len(await claim(worker)) for worker in workers] == [2, 2, 4]


async def test_a_share_left_unclaimed_goes_to_anyone(sides):
    await sides.trainer(batch_size=4)
    busy, _idle = await sides.worker("a"), await sides.worker("b")
    first = await busy.claim("a", 0, 100)
    assert len(first.leases) == 2
    await anyio.sleep(first.retry_s + 0.01)
    assert len(await claim(busy)) == 2


def let_time_pass(redis):
    """Longer than a share is kept for a worker that has its weights."""
    redis.client.hset(f"saltstream:{RUN}:shares", "until", 0)
    for key in redis.client.keys(f"saltstream:{RUN}:worker:*"):
        redis.client.hset(key, "loaded_at", 0)


async def test_an_engine_keeps_its_share_for_as_long_as_it_loads_and_a_moment_more(sides, redis):
    await sides.trainer(batch_size=8)
    quick, slow = await sides.worker("quick"), await sides.worker("slow")
    await slow.beat(pin=True)
    assert len(await claim(quick)) == 4
    let_time_pass(redis)
    waiting = await quick.claim("a", 0, 100)
    assert not waiting.leases and waiting.retry_s
    slow.unpin()
    await slow.beat()
    assert await claim(quick) == []
    assert len(await claim(slow, want=3)) == 3
    let_time_pass(redis)
    assert len(await claim(quick)) == 1


async def test_a_loading_engines_share_outlasts_the_next_version_but_not_its_worker(sides, redis):
    trainer = await sides.trainer(batch_size=4, bound=1)
    quick, slow = await sides.worker("quick"), await sides.worker("slow")
    await slow.beat(pin=True)
    for lease in await claim(quick):
        await quick.commit(lease, group_for(lease))
    await trainer.next_batch()
    await trainer.publish(Weights("a", 1, "path"))
    assert len(await claim(quick, version=1)) == 2
    let_time_pass(redis)
    assert await claim(quick, version=1) == []
    assert len(await claim(slow, version=1, want=5)) == 5
    redis.client.zadd(f"saltstream:{RUN}:workers", {"slow": 0})  # its heartbeat has expired
    assert len(await claim(quick, version=1)) == 6


async def test_a_preview_cannot_carry_terminal_commands(sides, redis):
    await sides.trainer()
    worker = await sides.worker()
    lease, _ = await claim(worker)
    await worker.commit(lease, group_for(lease), "a\x1b[2J\nb" + "c" * 999)
    preview = redis.entries(RUN, "groups")[0]["preview"]
    assert preview.startswith("a\\x1b[2J b") and len(preview) < 300
