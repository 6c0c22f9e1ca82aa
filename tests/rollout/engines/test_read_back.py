"""Faults planted in both engines, in bfloat16 at lr 1e-6, where logprobs show none of them.

vLLM has two tensor-parallel ranks here, and only the second is at fault.
"""

import asyncio
import secrets
from pathlib import Path

import anyio
import pytest

from rollout.engines.base import Request, Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine
from rollout.errors import EngineUnavailable, WrongWeights
from rollout.salt import WeightVersion
from tests.rollout.weights.published import Published
from tests.support import planted
from tests.support.runs import (
    ASYNC,
    Recorded,
    RecordedVllm,
    assert_accounted,
    lines,
    on_vllm,
    run_here,
    tiny_settings,
)
from tests.support.servers import NO_COMPILING, VllmServer
from tests.support.tasks import ROWS
from tests.support.tiny import gaps

pytestmark = pytest.mark.timeout(600)

AS_USERS_TRAIN = {"model.dtype": "bfloat16", "trainer.lr": 1e-6}
REQUEST = Request(tokens=list(range(3, 40)), max_tokens=4)


class PlantedEngine(planted.Planted, EmbeddedEngine):
    pass


@pytest.fixture(scope="module")
def faulty_vllm(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    flags = ["--dtype", "bfloat16", "--enable-lora", "--tensor-parallel-size", "2"]
    environment = NO_COMPILING | {planted.FILE: str(folder / "fault")}
    server = VllmServer(model, folder, *flags, module="tests.support.planted", **environment)
    server.fault = folder / "fault"
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture(params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)], scope="module")
def server(request):
    return request.getfixturevalue("faulty_vllm") if request.param == "vllm" else None


@pytest.fixture(scope="module")
def published(model, tmp_path_factory):
    return Published(model, tmp_path_factory.mktemp("published")).add(14).paths


class Driver:
    def __init__(self, server):
        self.server, self.run_id = server, secrets.token_hex(4)
        user = ServerUser(self.run_id, "planted", "w", 1)
        self.engine = VllmEngine(server.url, user) if server else PlantedEngine("bfloat16", 256, 1024)
        self.plant("")

    def plant(self, fault):
        self.engine.fault = fault
        if self.server:
            self.server.fault.write_text(fault)

    async def sync(self, paths, version):
        return await self.engine.sync(Update(WeightVersion(self.run_id, "a", version), paths[version]))

    async def assert_stopped_until_sound(self, paths, version):
        """A request waits while the weights are wrong, and is then sampled by the right ones alone."""
        assert WeightVersion.parse((await self.engine.status()).version) is None
        waiting = asyncio.ensure_future(self.engine.generate(REQUEST))
        await anyio.sleep(0.3)
        assert not waiting.done()
        self.plant("")
        synced = await self.sync(paths, version)
        assert synced.flushed and (await waiting).versions == [(synced.version, 4)]


@pytest.fixture
async def driver(server):
    driver = Driver(server)
    yield driver
    await driver.engine.close()


# First, because a server that has loaded whole weights no longer has an adapter's base.
async def test_a_stale_adapter_is_caught_at_once(driver, model, tmp_path):
    adapters = Published(model, tmp_path, {"trainer.lora.rank": 4, "trainer.lora.alpha": 7}).add(3).paths
    for version in (0, 1):
        synced = await driver.sync(adapters, version)
        assert synced.proved and not synced.repaired
    driver.plant("stale adapter")
    with pytest.raises(WrongWeights, match=r"version 2, .*layers\.0\.self_attn.*lora_"):
        await driver.sync(adapters, 2)
    await driver.assert_stopped_until_sound(adapters, 2)


KINDS_OF_VERSION = {"adapter": {"trainer.lora.rank": 4}, "whole, then patches": {}}
BFLOAT16_NOISE = 0.5  # in one token's logprob


async def assert_versions_load(engine, run_id, model, folder, kind):
    for version, path in enumerate(Published(model, folder, KINDS_OF_VERSION[kind]).add(3).paths):
        synced = await engine.sync(Update(WeightVersion(run_id, "a", version), path))
        assert synced.proved and not synced.repaired
        # These updates are far too small to move a logprob away from the first version's.
        assert gaps(model, REQUEST.tokens, await engine.generate(REQUEST)).max() < BFLOAT16_NOISE


@pytest.mark.parametrize("kind", KINDS_OF_VERSION)
async def test_sound_versions_load_and_are_read_back(driver, model, tmp_path, kind):
    await assert_versions_load(driver.engine, driver.run_id, model, tmp_path, kind)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ("frozen", r".*; and \d+ more"),
        ("one behind", r".*; and \d+ more"),
        ("stale layer", r"model\.layers\.1\.mlp\.down_proj\S* differs[^;]*"),
        ("stale head", r"lm_head\S* differs[^;]*"),
    ],
)
async def test_a_lasting_fault_is_named_at_the_first_version_that_it_touches(driver, published, fault, named):
    for version in (0,) if fault == "one behind" else (0, 1):  # that one then moves on, but to version 1
        assert not (await driver.sync(published, version)).repaired
    driver.plant(fault)
    with pytest.raises(
        WrongWeights, match=rf"version 2, even after .* second time: {named}\. Nothing"
    ) as caught:
        await driver.sync(published, 2)
    assert "on rank 0" not in str(caught.value) and ("on rank 1" in str(caught.value)) == bool(driver.server)
    await driver.assert_stopped_until_sound(published, 2)


async def test_half_a_patch_is_caught_and_repaired_before_anything_is_sampled(driver, published):
    await driver.sync(published, 0)
    driver.plant("half a patch")
    synced = await driver.sync(published, 1)
    assert "differs" in synced.repaired and synced.flushed and synced.proved
    driver.plant("")
    assert not (await driver.sync(published, 2)).repaired


async def test_an_engine_that_skips_versions_or_joins_late_computes_as_one_that_loads_them_whole(
    driver, published
):
    scores = []
    for route in ([0, 1, 2, 7, 13], [1, 13], [13]):  # patches; too many for that; none
        driver.run_id = f"{driver.run_id}x"
        for version in route:
            assert not (await driver.sync(published, version)).repaired
        scores.append((await driver.engine.score(REQUEST.tokens))[0])
    assert scores[0] == scores[1] == scores[2]


@pytest.mark.vllm
async def test_nothing_is_sampled_after_a_load_fails_on_one_rank(faulty_vllm, published):
    driver = Driver(faulty_vllm)
    try:
        await driver.sync(published, 0)
        driver.plant("fails half-way")
        with pytest.raises(EngineUnavailable, match=r"MemoryError: planted \(rank 1\)"):
            await driver.sync(published, 1)
        await driver.assert_stopped_until_sound(published, 1)
    finally:
        await driver.engine.close()


async def test_a_run_stops_at_version_1_on_an_engine_that_keeps_version_0(model, tmp_path, redis, server):
    class Frozen(planted.Planted, Recorded):
        async def sync(self, update):
            self.fault = "frozen" if update.version.number else ""
            return await super().sync(update)

    class FrozenVllm(RecordedVllm):
        def __init__(self, _spec, view, _chat):
            super().__init__(server.url, view)

        async def sync(self, update):
            server.fault.write_text("frozen" if update.version.number else "")
            return await super().sync(update)

    with pytest.raises(WrongWeights, match="weights of version 1, "):
        await run_here(
            tiny_settings(model, tmp_path, AS_USERS_TRAIN), redis, FrozenVllm if server else Frozen
        )
    assert {group["end_version"] for group in redis.entries("run", "groups")} == {"0"}


@pytest.mark.parametrize("steps", [12, pytest.param(200, marks=pytest.mark.soak)])
async def test_sound_syncs_raise_no_false_alarm(model, tmp_path, redis, server, caplog, steps):
    if server:
        server.fault.write_text("")
    changes = {"trainer.steps": steps, "weights.full_every": steps // 3, "env.args.turns": 1}
    mode = {f"{ASYNC}.enabled": True}  # with a bound of 0, so that the engine skips no version
    settings = tiny_settings(model, tmp_path, AS_USERS_TRAIN | changes | mode)
    (engine,) = await run_here(settings, redis, on_vllm(server) if server else Recorded)
    assert_accounted(settings, ROWS)
    assert (engine.loads if server else [version for version, _ in engine.syncs])[:steps] == list(
        range(steps)
    )
    # Transformers warns of the test model's generation settings, once in each process.
    ours = [record for record in caplog.records if not record.name.startswith("transformers")]
    assert not [record.message for record in ours if record.levelname != "INFO"]
    metrics = lines(settings, "metrics")
    assert all(engine.proved) and sum(line["proof_seconds"] for line in metrics) > 0
    assert (
        max(line["publish_bytes"] for line in metrics)
        < Path(model, "model.safetensors").stat().st_size / 2 / 10
    )
