from contextlib import nullcontext
from types import SimpleNamespace

import anyio

from buffer.client.producer import Claim
from buffer.messages import Lease
from buffer.waiting import Signal, in_background
from rollout.dispatcher import Dispatcher
from rollout.salt import WeightVersion
from tests.support.rig import eventually, prompt_at


async def test_room_that_comes_free_during_a_claim_is_filled_with_no_further_wake_up():
    """A fake stands in for Redis, so that a group ends exactly while a claim is under way."""
    held, asked = {"first": None, "second": None}, []

    async def claim(_lineage, _version, room):
        asked.append(room)
        held.pop("second", None)
        leases = [Lease(f"{len(asked)}-{n}", prompt_at(n), "a", 0, 0) for n in range(room)]
        held.update({lease.id: anyio.CancelScope() for lease in leases})
        return Claim(leases=leases)

    producer = SimpleNamespace(
        held=held,
        claim=claim,
        with_images=lambda _: anyio.sleep_forever(),
        activity=SimpleNamespace(generating=nullcontext),
        report=SimpleNamespace(name="w"),
    )
    maker = SimpleNamespace(
        spec=SimpleNamespace(generator=SimpleNamespace(max_groups=3)), make=lambda *_: anyio.sleep_forever()
    )
    syncer = SimpleNamespace(live=WeightVersion("run", "a", 0), dtype="float32")
    with anyio.fail_after(30):
        async with in_background(Dispatcher(maker, None, syncer, producer, Signal(), print).run):
            await eventually(lambda: len(asked) == 2)
    assert asked == [1, 1] and len(held) == 3
