"""Run folders that are copied, moved or restored from a backup, while Redis and engines stay up."""

import shutil
from pathlib import Path

import pytest

from buffer.errors import SaltstreamError
from tests.support.runs import ASYNC, Recorded, assert_accounted, run_here, tiny_settings
from tests.support.tasks import ROWS
from trainer.audit import audit
from trainer.storage import checkpoints
from trainer.storage.records import Records


class Survivor:
    """For `run_here`: one engine that keeps its weights from run to run, as a vLLM server does."""

    engine = None

    def __call__(self, *arguments):
        if self.engine is None:
            self.engine = Recorded(*arguments)
            self.close, self.engine.close = self.engine.close, self.stay_open
        return self.engine

    async def stay_open(self):
        pass


@pytest.fixture
async def survivor():
    survivor = Survivor()
    yield survivor
    await survivor.close()


@pytest.fixture
def settings(model, tmp_path):
    changes = {"run.audit": True, "trainer.checkpoint_every": 2, f"{ASYNC}.max_staleness_steps": 2}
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
            shutil.copytree(settings["run.dir"], backup)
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
    await run_here(settings | {"trainer.steps": 5}, redis, survivor)
    assert last_lineage(settings) == first

    restore(tmp_path / "backup", settings)
    if witness != "Redis":  # it goes back with the folder, as a private one does
        redis.stop()
        redis.start()
    if witness != "the folder":  # a disk that is rolled back to a snapshot leaves no trace in its files
        monkeypatch.setattr(checkpoints, "is_untouched", lambda *_: True)
    settings |= {"trainer.steps": 6, "trainer.lr": 1e-2}
    if witness == "an engine":
        with pytest.raises(SaltstreamError, match="An engine has later weights .* same command again"):
            await run_here(settings, redis, survivor)
    await run_here(settings, redis, survivor)
    assert last_lineage(settings) > first
    assert_sound(settings)
