"""Run folders that are copied, moved or restored from a backup, while Redis and engines stay up."""

import asyncio
import json
import shutil
from pathlib import Path

import anyio
import pytest
from safetensors.torch import load_file, save_file

from buffer.errors import ConfigError, SaltstreamError
from tests.support import tiny
from tests.support.runs import ASYNC, Recorded, assert_accounted, run_here, tiny_settings
from tests.support.servers import wait_until
from tests.support.tasks import ROWS
from trainer.audit import audit
from trainer.config.parse import build
from trainer.launch.redis_server import private_redis
from trainer.launch.run import run
from trainer.run_folder import checkpoints
from trainer.run_folder.fingerprint import model_fingerprint
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import existing_run
from trainer.run_folder.records import Records


class Server(Recorded):
    """Like a vLLM server, it outlives its workers, and finishes a load that one of them began."""

    loading = None

    async def sync(self, update):
        self.loading = asyncio.ensure_future(super().sync(update))
        return await asyncio.shield(self.loading)

    async def close(self):
        # A worker closes its engine while it is being cancelled. That must not cut the load short.
        with anyio.CancelScope(shield=True):
            if self.loading:
                await self.loading


@pytest.fixture
async def survivor():
    """For `run_here`: every run gets the same engine."""
    engines = []

    def make_engine(*arguments):
        engines[:] = engines or [Server(*arguments)]
        return engines[0]

    yield make_engine
    await Recorded.close(engines[0])


@pytest.fixture
def settings(model, tmp_path):
    changes = {
        "run.audit": True,
        "trainer.checkpoint_every": 2,
        f"{ASYNC}.max_staleness_steps": 2,
        f"{ASYNC}.pace": False,
    }
    return tiny_settings(model, tmp_path, changes)


def restore(backup, settings):
    shutil.rmtree(settings["run.dir"])
    shutil.copytree(backup, settings["run.dir"])


def last_lineage(settings):
    return checkpoints.newest_good(Path(settings["run.dir"]))[1].lineage


def assert_sound(settings):
    assert_accounted(settings, ROWS)
    fresh = audit(Path(settings["run.dir"]))["fresh"]
    assert fresh["tokens"] and fresh["max_gap"] < 1e-4


async def test_a_backup_from_between_checkpoints_starts_a_new_lineage_each_time_it_is_restored(
    settings, tmp_path, redis, survivor, monkeypatch
):
    append, backup, lineages = Records.append, tmp_path / "backup", []

    def back_up_and_stop(records, batch, *more):
        append(records, batch, *more)
        if batch.step == 3 and not backup.exists():
            # Step 2's checkpoint is written in the background.
            wait_until(lambda: checkpoints.newest_step(Path(settings["run.dir"])) == 2)
            shutil.copytree(settings["run.dir"], backup, ignore=shutil.ignore_patterns(".staging"))
        elif batch.step == 3:  # this leaves groups in Redis, from a lineage that the backup does not have
            raise SaltstreamError("Stopped")

    settings["trainer.steps"] = 7
    with monkeypatch.context() as patch:
        patch.setattr(Records, "append", back_up_and_stop)
        await run_here(settings, redis, survivor)
        lineages.append(last_lineage(settings))
        restore(backup, settings)
        with pytest.raises(SaltstreamError, match="Stopped"):
            await run_here(settings, redis, survivor)
    lineages.append(redis.client.hget("saltstream:run:run", "lineage"))
    restore(backup, settings)
    await run_here(settings | {"trainer.lr": 1e-2}, redis, survivor)
    assert lineages[0] < lineages[1] < last_lineage(settings)
    assert_sound(settings)


@pytest.mark.parametrize("witness", ["the folder", "Redis", "an engine"])
async def test_any_one_witness_shows_that_a_finished_run_was_restored(
    settings, tmp_path, redis, survivor, monkeypatch, witness
):
    await run_here(settings | {"trainer.steps": 2}, redis, survivor)
    shutil.copytree(settings["run.dir"], tmp_path / "backup")
    redis.client.save()
    first = last_lineage(settings)
    # Under the bound of 2, step 6 needs an engine that is past version 2.
    settings["trainer.steps"] = 6
    await run_here(settings, redis, survivor)
    assert last_lineage(settings) == first

    restore(tmp_path / "backup", settings)
    if witness != "Redis":  # it goes back with the folder, as a private one does
        redis.stop()
        redis.start()
    if witness != "the folder":  # a disk that is rolled back to a snapshot leaves no trace in its files
        monkeypatch.setattr(checkpoints, "is_untouched", lambda *_: True)
    settings["trainer.lr"] = 1e-2
    if witness == "an engine":
        with pytest.raises(SaltstreamError, match="An engine has later weights .* same command again"):
            await run_here(settings, redis, survivor)
    await run_here(settings, redis, survivor)
    assert last_lineage(settings) > first
    assert_sound(settings)


async def test_a_copy_becomes_a_run_of_its_own_and_a_moved_folder_stays_the_same_run(model, tmp_path, redis):
    settings, original = tiny_settings(model, tmp_path, {"trainer.steps": 1}), tmp_path / "run"
    await run_here(settings, redis)
    (original / "redis.url").write_text("redis://default:secret@127.0.0.1:1/0")
    first, settings["trainer.steps"] = existing_run(original).run_id, 2
    with pytest.raises(ConfigError, match="Cannot resume .*: run.name was"):
        run(build(settings | {"run.name": "other"}))

    for folder, name in ((tmp_path / "copy", "run"), (tmp_path / "renamed", "other")):
        shutil.copytree(original, folder)
        copied = settings | {"run.dir": str(folder), "run.name": name}
        await run_here(copied, redis)
        assert_accounted(copied, ROWS)
        assert existing_run(folder).run_id != first and not (folder / "redis.url").exists()

    moved = original.rename(tmp_path / "moved")
    await run_here(settings | {"run.dir": str(moved)}, redis)
    assert existing_run(moved).run_id == first and (moved / "redis.url").exists()


async def test_a_copy_never_uses_the_private_redis_of_its_original(tmp_path):
    original, copy = RunFolder(tmp_path / "original"), RunFolder(tmp_path / "copy")
    with original.owned(1):
        async with private_redis(original, 10) as first:
            shutil.copytree(original.path, copy.path)
            with copy.owned(1):
                async with private_redis(copy, 10) as second:
                    assert first.rpartition(":")[2] != second.rpartition(":")[2]
                    assert (copy.path / "redis.url").read_text().strip() == second
            async with private_redis(original, 10) as again:  # as a trainer that takes over from a frozen one
                assert again == first


async def test_a_resume_knows_the_model_by_its_contents_and_not_its_path(model, tmp_path, redis):
    first, second, other = (tmp_path / name for name in ("first", "second", "other"))
    shutil.copytree(model, first)
    settings = tiny_settings(str(first), tmp_path, {"trainer.steps": 1})
    await run_here(settings, redis)
    settings["trainer.steps"] = 2

    def refused(path, reason):
        with pytest.raises(ConfigError, match=f"Cannot resume .*: model.name .*{reason}"):
            run(build(settings | {"model.name": str(path)}))

    shutil.copytree(model, other)
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    refused(other, "differs in its config")
    refused(second, "not on this host")
    weights = load_file(f"{model}/model.safetensors")
    weights["model.embed_tokens.weight"][200, 30] += 1e-3
    for path in (first, other):
        save_file(weights, path / "model.safetensors")
        refused(path, "weights")

    shutil.rmtree(first)
    shutil.copytree(model, second, ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.plain_model(model).save_pretrained(second, max_shard_size="100KB")
    stored = (tmp_path / "run" / "run.json").read_text()
    (tmp_path / "run" / "run.json").write_text(
        json.dumps(json.loads(stored) | {"model": {}})
    )  # as in format 1
    refused(second, "a link to it at the old path")
    (tmp_path / "run" / "run.json").write_text(stored)
    await run_here(settings | {"model.name": str(second)}, redis)
    assert_accounted(settings, ROWS)


def test_a_model_in_the_hubs_cache_is_the_same_as_its_folder(model, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    cached, commit = tmp_path / "models--some--model", "0" * 40
    assert model_fingerprint("some/model") == {}
    shutil.copytree(model, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    assert model_fingerprint("some/model") == model_fingerprint(model) != {}
