"""What a worker checks after each sync, beside the weights: the prefix cache and the probe. And what the audit says."""

import asyncio
import time
from contextlib import nullcontext

import pytest
from msgspec.structs import replace

from buffer.errors import ConfigError
from rollout.errors import StaleCache, WrongWeights
from rollout.model.weights import store
from rollout.sync.syncer import WeightSyncer
from tests.support.runs import ASYNC, Recorded, RecordedVllm, assert_accounted, run_here, tiny_settings
from tests.support.tasks import ROWS
from trainer.audit import audit, table

BFLOAT16 = {"model.dtype": "bfloat16", "trainer.lr": 1e-6, "trainer.steps": 2}
NO_FLUSH = {f"{ASYNC}.enabled": True}


def with_fault(fault, server):
    """An engine of either kind, with the methods of `fault` in front."""
    if not server:
        return type("Faulty", (fault, Recorded), {})
    return lambda _spec, view, _chat: type("Faulty", (fault, RecordedVllm), {})(server.url, view)


class DropsSalts:
    async def generate(self, request):
        return await super().generate(replace(request, salt=None))


class KeepsTheFirstSalt:
    """It passes the check on joining, and ignores each later version's salt."""

    async def generate(self, request):
        return await super().generate(replace(request, salt=request.salt.replace(":v1", ":v0")))


class NeverFlushes:
    async def sync(self, update):
        return await super().sync(replace(update, last_flush=-1))


@pytest.mark.parametrize(
    ("fault", "changes", "when", "committed"),
    [
        (DropsSalts, NO_FLUSH, "under another salt", set()),
        (KeepsTheFirstSalt, NO_FLUSH, "under the new salt of version 1", {"0"}),
        (NeverFlushes, {"generator.use_cache_salt": False}, "after the flush for version 1", {"0"}),
    ],
)
async def test_a_salt_or_flush_with_no_effect_is_caught_in_bfloat16(
    model, tmp_path, redis, server, fault, changes, when, committed
):
    with pytest.raises(StaleCache, match=when):
        await run_here(tiny_settings(model, tmp_path, BFLOAT16 | changes), redis, with_fault(fault, server))
    assert {group["end_version"] for group in redis.entries("run", "groups")} == committed


@pytest.mark.parametrize("bound", [0, 1], ids=["no group open at the sync", "a group open"])
async def test_a_flush_with_no_effect_is_caught_even_if_the_cache_turns_over_between_syncs(
    model, tmp_path, redis, bound, monkeypatch
):
    """Episodes wait during a sync here. A cache this small could turn over within one, and a miss then says nothing."""
    engine_in_use = asyncio.Lock()

    class TakesTurns(NeverFlushes):
        async def generate(self, request):
            async with engine_in_use if request.seed else nullcontext():  # the check of the cache has no seed
                return await super().generate(request)

    async def sync_alone(syncer, sync=WeightSyncer._sync):
        async with engine_in_use:
            return await sync(syncer)

    monkeypatch.setattr(WeightSyncer, "_sync", sync_alone)
    small = {"engine.cache_tokens": 256, "generator.n_samples_per_prompt": 8, "trainer.batch_size": 4}
    flush = {f"{ASYNC}.clear_kv_cache_on_weight_sync": True, f"{ASYNC}.max_staleness_steps": bound}
    pace = {"generator.max_groups": 1, "env.args.pause": 0.1, "trainer.steps": 4}
    with pytest.raises(StaleCache, match="after the flush for version 1"):
        settings = tiny_settings(model, tmp_path, BFLOAT16 | small | flush | pace)
        await run_here(settings, redis, with_fault(TakesTurns, None))


async def test_an_engine_that_loses_its_kv_at_each_sync_gets_one_warning(
    model, tmp_path, redis, server, caplog
):
    class AlwaysFlushes:
        async def sync(self, update):
            return await super().sync(replace(update, last_flush=update.version.number))

    settings = tiny_settings(model, tmp_path, NO_FLUSH | {"trainer.steps": 5, "env.args.turns": 1})
    await run_here(settings, redis, with_fault(AlwaysFlushes, server))
    assert [r.name for r in caplog.records if "keeps no KV across a sync" in r.message] == [
        "rollout.sync.syncer",
        "trainer.monitoring.progress",
    ]


class Noisy(Recorded):
    """Its probe is off by 0.01, except for every `sound_every`th time."""

    probes, sound_every = 0, 10**9

    async def score(self, tokens):
        self.probes += 1
        scored, version = await super().score(tokens)
        return [logprob + 0.01 * bool(self.probes % self.sound_every) for logprob in scored], version


async def test_a_probe_is_tried_three_times_and_its_tolerance_can_be_set(model, tmp_path, redis):
    def settings(name, **changes):
        return tiny_settings(model, tmp_path / name, {"run.name": name, "trainer.steps": 1} | changes)

    with pytest.raises(
        WrongWeights, match="3 times.*0.01 from.*read back from it exactly.*engine.probe_tolerance"
    ):
        await run_here(settings("strict"), redis, Noisy)
    assert not redis.entries("strict", "groups")
    await run_here(settings("lucky"), redis, type("Lucky", (Noisy,), {"sound_every": 3}))
    await run_here(settings("lenient", **{"engine.probe_tolerance": 0.02, "run.audit": True}), redis, Noisy)
    assert audit(tmp_path / "lenient/run")["tolerance"] == 0.02


async def test_an_engine_that_cannot_prove_its_weights_is_refused_with_the_fix(model, tmp_path, redis):
    class Unproved(Recorded):
        async def sync(self, update):
            return await super().sync(replace(update, prove=False))

    with pytest.raises(ConfigError, match="cannot read its weights back.*engine.prove_weights=false"):
        await run_here(tiny_settings(model, tmp_path, BFLOAT16), redis, Unproved)
    assert not redis.entries("run", "groups")


@pytest.mark.parametrize(
    ("changes", "verdicts"),
    [
        ({"model.dtype": "float32"}, ["Proved exactly", "Proved exactly", "Passed"]),
        (NO_FLUSH, ["Proved exactly", "Proved exactly", "Within a tolerance", "Cannot tell from logprobs"]),
        (
            NO_FLUSH | {"engine.prove_weights": False, "generator.use_cache_salt": False},
            ["Not proved", "Proved exactly", "Not proved", "Within a tolerance", "Cannot tell from logprobs"],
        ),
    ],
)
async def test_the_audit_says_what_is_exact_what_is_near_and_what_it_cannot_see(
    model, tmp_path, redis, changes, verdicts
):
    await run_here(tiny_settings(model, tmp_path, BFLOAT16 | {"run.audit": True} | changes), redis)
    rows = table(audit(tmp_path / "run")).splitlines()[3:]
    assert [row.replace(":", ",").partition(",")[0] for row in rows] == verdicts


async def test_a_download_may_outlast_the_timeout_while_it_gets_on(
    model, tmp_path, redis, monkeypatch, caplog
):
    def slowly(url, file, on_progress, download=store.download):
        for _ in range(25 if "v000001" in url and "patch" in url else 0):
            time.sleep(0.1)
            on_progress()
        download(url, file, on_progress)

    monkeypatch.setattr(store, "download", slowly)
    changes = {"weights.url": str(tmp_path / "store"), "engine.timeout_s": 1}
    settings = tiny_settings(model, tmp_path, BFLOAT16 | changes)
    with caplog.at_level("INFO"):
        await run_here(settings, redis)
    assert_accounted(settings, ROWS)
    assert "Waiting for the engine (embedded) to load version 1" in caplog.text
    assert "Handing all work back" not in caplog.text
