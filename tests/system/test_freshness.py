"""Real training runs, checked afterwards by the audit and on the way by the probe."""

import json
import shutil
from pathlib import Path

import anyio
import pytest
import torch
from safetensors.torch import load_file

from buffer.errors import ConfigError
from rollout.engines.base import Update
from rollout.errors import WrongWeights
from tests.support.runs import ASYNC, Recorded, assert_accounted, lines, on_vllm, run_here, tiny_settings
from tests.support.tasks import ROWS
from trainer.audit import audit

FLUSH = f"{ASYNC}.clear_kv_cache_on_weight_sync"
OVERLAPPING = {
    "run.audit": True,
    f"{ASYNC}.max_staleness_steps": 2,
    f"{ASYNC}.pace": False,
    "trainer.steps": 8,
    "env.args": {"turns": 3, "pause": 0.3},
}


@pytest.fixture
def train(model, tmp_path, redis, server):
    async def train(changes):
        settings = tiny_settings(model, tmp_path, OVERLAPPING | changes)
        await run_here(settings, redis, on_vllm(server) if server else Recorded)
        assert_accounted(settings, ROWS)
        return settings, audit(Path(settings["run.dir"]))

    return train


async def test_with_salt_fresh_tokens_match_and_carried_ones_do_not(train, caplog):
    settings, result = await train({"generator.temperature": 0.7})
    assert result["ok"] and result["fresh"]["tokens"] and result["fresh"]["max_gap"] < 1e-4
    assert result["carried"]["mean_gap"] > 1e-3
    metrics = lines(settings, "metrics")
    assert result["fresh"]["tokens"] + result["carried"]["tokens"] == sum(
        m["sampled_tokens"] for m in metrics
    )
    assert result["carried"]["tokens"] == round(
        sum(m["carried_fraction"] * m["sampled_tokens"] for m in metrics)
    )
    first = metrics[0]  # on policy, so the ratio is 1 at this temperature too
    assert first["logprob_gap_fresh"] == first["logprob_gap_by_age"]["0"] < 1e-5
    assert (first["clip_fraction"], first["effective_sample_size"]) == (0, pytest.approx(1))
    assert max(m["logprob_gap_by_age"].get("2", 0) for m in metrics) > 1e-2
    assert min(m["cache_hit_rate"] for m in metrics) > 0.3 and sum(m["paused_seconds"] for m in metrics) > 0
    assert "stale KV" not in caplog.text


async def test_with_flush_all_tokens_match(train):
    _, result = await train({FLUSH: True, "generator.use_cache_salt": False})
    assert result["ok"] and result["carried"]["tokens"]
    assert max(result["fresh"]["max_gap"], result["carried"]["max_gap"]) < 1e-4


async def test_with_neither_the_audit_fails(train, start):
    settings, result = await train({"generator.use_cache_salt": False})
    assert result["fresh"]["mean_gap"] > 100 * 1e-4
    printed = json.loads(start("trainer.audit", settings["run.dir"], "--json").wait(1).splitlines()[-1])
    assert printed["fresh"] == pytest.approx(result["fresh"], rel=1e-3)


async def test_the_trainer_warns_of_stale_kv_while_it_trains(model, tmp_path, redis, caplog):
    await run_here(
        tiny_settings(model, tmp_path, {f"{ASYNC}.enabled": True, "generator.use_cache_salt": False}), redis
    )
    assert (
        "Step 1:" not in caplog.text and "Step 2: trajectories begun at the trainer's current" in caplog.text
    )


async def test_the_audit_names_what_it_lacks(model, tmp_path, redis):
    settings = tiny_settings(model, tmp_path, {"run.audit": True, "trainer.steps": 2})
    folder = Path(settings["run.dir"])
    with pytest.raises(ConfigError, match="not a run folder"):
        audit(folder)
    await run_here(settings, redis)
    for name, message in (("weights", "weights in .* are missing"), ("audit", "run.audit=true")):
        shutil.rmtree(folder / name)
        with pytest.raises(ConfigError, match=message):
            audit(folder)


async def test_groups_of_a_version_that_fails_the_probe_never_reach_the_buffer(model, tmp_path, redis):
    class GoesWrong(Recorded):
        async def score(self, tokens):
            await anyio.sleep(0.2)  # groups finish meanwhile, and must be held back
            scored, version = await super().score(tokens)
            return [logprob + version.endswith(":1") for logprob in scored], version

    with pytest.raises(WrongWeights, match="failed the probe for version 1.*earlier versions passed"):
        await run_here(tiny_settings(model, tmp_path), redis, GoesWrong)
    assert [group["end_version"] for group in redis.entries("run", "groups")] == ["0", "0"]
    assert [entry["reason"] for entry in redis.entries("run", "prompts")].count("returned") == 2


async def test_a_probe_that_overlaps_another_sync_is_repeated(model, tmp_path, redis):
    class Overtaken(Recorded):
        probes = 0

        async def score(self, tokens):
            self.probes += 1
            scored, version = await super().score(tokens)
            return ([0.0] * len(scored), f"{version}9") if self.probes == 2 else (scored, version)

    settings = tiny_settings(model, tmp_path, {"trainer.steps": 2})
    (engine,) = await run_here(settings, redis, Overtaken)
    assert_accounted(settings, ROWS)
    assert engine.probes >= 3


async def test_clean_up_spares_the_version_that_a_slow_engine_is_loading(model, tmp_path, redis):
    settings = tiny_settings(
        model, tmp_path, {f"{ASYNC}.max_staleness_steps": 6, f"{ASYNC}.pace": False, "trainer.steps": 12}
    )
    seen = []

    class Slow(Recorded):
        async def sync(self, update: Update):
            if len(self.syncs) == 1:
                while len(lines(settings, "metrics")) < 7:
                    await anyio.sleep(0.02)
                await anyio.sleep(0.3)
                seen.extend([Path(update.path), *sorted(Path(update.path).parent.glob("v*"))])
            return await super().sync(update)

    await run_here(settings, redis, Slow)
    loading, *on_disk = seen
    assert on_disk[0] == loading and [path.name[:7] for path in on_disk[1:]] == ["v000006", "v000007"]
    assert not loading.exists()


async def test_small_updates_accumulate_in_float32_while_bfloat16_is_served(model, tmp_path, redis):
    changes = {"model.dtype": "bfloat16", "trainer.lr": 1e-6, "run.audit": True}
    name, folder = "model.layers.0.mlp.up_proj.weight", tmp_path / "run"
    moved = []
    for steps in (2, 4):  # the second run resumes the first
        await run_here(tiny_settings(model, tmp_path, changes | {"trainer.steps": steps}), redis)
        initial, master, served = (
            load_file(path / "model.safetensors")[name]
            for path in (Path(model), folder / "final", max((folder / "weights").glob("v*")))
        )
        assert (master.dtype, served.dtype) == (torch.float32, torch.bfloat16)
        assert torch.equal(master.bfloat16(), served) and (served == initial.bfloat16()).float().mean() > 0.9
        moved.append((master - initial).abs().max())
    assert 1.8e-6 < moved[0] < 2.2e-6 and 3.5e-6 < moved[1] < 4.4e-6
    assert audit(folder)["ok"]
