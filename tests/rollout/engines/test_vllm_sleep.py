"""vLLM goes to sleep, and wakes at the next sync. Its CPU build pauses and forgets its KV, but frees no memory."""

import asyncio
import secrets
from contextlib import asynccontextmanager

import anyio
import pytest

from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine
from tests.rollout.engines.test_engines import NOISE, PROMPT, Driver
from tests.support.tiny import gaps

pytestmark = pytest.mark.vllm


@asynccontextmanager
async def driving(server, versions):
    run_id = secrets.token_hex(4)
    driver = Driver(VllmEngine(server.url, ServerUser(run_id, "sleep", "w", 5)), run_id, versions)
    try:
        yield driver
    finally:
        await driver.engine.close()


async def assert_sleeps_and_wakes(driver, version, while_asleep=lambda: None, noise=NOISE):
    """The engine serves version 0, and is woken by a sync to `version`."""
    await driver.generate("before")
    for _ in range(2):
        await driver.engine.sleep()
        status = await driver.engine.status()
        assert (status.asleep, status.paused, status.version) == (True, False, driver.name_of(0))
    while_asleep()
    waiting = asyncio.ensure_future(driver.generate("during", max_tokens=1))
    await anyio.sleep(0.3)
    assert not waiting.done()

    assert not (await driver.sync(version)).repaired
    status = await driver.engine.status()
    assert (status.asleep, status.paused, status.version) == (False, False, driver.name_of(version))
    assert len((await waiting).tokens) == 1
    # A GPU's KV is gone after a sleep, so a hit would read memory that holds nothing.
    reply = await driver.generate("before")
    assert reply.cached_tokens == 0 and gaps(driver.versions[version], PROMPT, reply).max() < noise


@pytest.mark.parametrize("version", [0, 1], ids=["same version", "next version"])
async def test_a_sync_wakes_a_sleeping_server_with_the_right_weights(vllm, versions, version):
    async with driving(vllm, versions) as driver:
        await driver.sync(0)
        await assert_sleeps_and_wakes(driver, version)
