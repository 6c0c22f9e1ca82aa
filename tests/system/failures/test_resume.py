"""Stopping a run in every way, and running the same command again."""

import itertools
import signal
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from buffer.errors import ConfigError, Replaced, SaltstreamError
from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, run_here, tiny_settings
from tests.support.servers import alive, wait_until
from tests.support.tasks import ROWS
from trainer.config.parse import build
from trainer.distributed import tensor_files
from trainer.launch.run import run
from trainer.run_folder import checkpoints
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.records import Records

LIVELY = {
    f"{ASYNC}.max_staleness_steps": 2,
    f"{ASYNC}.pace": False,
    "env.args.pause": 0.3,
    "redis.lease_s": 2,
    "trainer.steps": 10**4,
}


def final_weights(settings):
    tensors = load_file(Path(settings["run.dir"]) / "final" / "model.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(tensors.items())])


def reach(settings, step, trainer):
    wait_until(lambda: len(lines(settings, "metrics")) >= step or not trainer.running)
    assert trainer.running, trainer.output


async def test_more_steps_extend_a_run_to_the_same_weights_as_one_unbroken_run(model, tmp_path, redis):
    whole, parts = (
        tiny_settings(model, tmp_path / name, {"trainer.steps": 6}) for name in ("whole", "parts")
    )
    await run_here(whole, redis)
    await run_here(parts | {"trainer.steps": 3}, redis)
    halfway = final_weights(parts)
    await run_here(parts, redis)
    assert_accounted(parts, ROWS)
    assert (final_weights(parts) - final_weights(whole)).norm() < 1e-3 * (
        halfway - final_weights(whole)
    ).norm()
    assert len({line["salt"].split(":")[1] for line in lines(parts, "ledger")}) == 1


async def test_a_change_that_would_corrupt_the_run_is_refused_by_name(model, tmp_path, redis):
    settings = tiny_settings(model, tmp_path, {"trainer.steps": 1})
    await run_here(settings, redis)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Other"}')
    changes = {
        "trainer.batch_size": 3,
        "run.seed": 1,
        "env.args": {"turns": 1},
        "data.train": f"{tmp_path}/rows.jsonl",
    }
    for name, value in changes.items():
        with pytest.raises(ConfigError, match=f"Cannot resume .*: {name} "):
            run(build(settings | {"trainer.steps": 2, name: value}))


async def test_a_torn_checkpoint_gives_way_to_the_last_good_one(model, tmp_path, redis, caplog):
    settings = tiny_settings(model, tmp_path, {"trainer.checkpoint_every": 1})
    await run_here(settings, redis)
    newest, older = checkpoints.saved(tmp_path / "run")
    with (newest / "optimizer.safetensors").open("r+b") as file:
        file.seek(-100, 2)
        file.write(b"torn")
    with (tmp_path / "run" / "ledger.jsonl").open("a") as file:
        file.write('{"prompt_id": "half a li')
    assert checkpoints.newest_good(tmp_path / "run")[0] == older
    settings["trainer.steps"] = 5
    await run_here(settings, redis)
    assert "does not match its checksum" in caplog.text
    assert_accounted(settings, ROWS)
    lineages = [line["salt"].split(":")[1] for line in lines(settings, "ledger")]
    assert lineages[0] == lineages[5] != lineages[6]

    for path in checkpoints.saved(tmp_path / "run"):
        (path / "manifest.json").write_text("{")
    with pytest.raises(SaltstreamError, match="Every checkpoint .* is damaged"):
        await run_here(settings | {"trainer.steps": 6}, redis)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
async def test_a_full_disk_is_named_and_the_last_checkpoint_still_loads(model, tmp_path, redis, monkeypatch):
    settings = tiny_settings(model, tmp_path, {"trainer.checkpoint_every": 2, "trainer.steps": 6})
    await run_here(settings | {"trainer.steps": 2}, redis)
    with monkeypatch.context() as patch, pytest.raises(SaltstreamError, match="The disk is full"):
        patch.setattr(tensor_files, "save_file", lambda *_: Path("/dev/full").write_bytes(b"x"))
        await run_here(settings, redis)
    assert [path.name for path in checkpoints.saved(tmp_path / "run")] == ["step-000002"]
    await run_here(settings, redis)
    assert_accounted(settings, ROWS)


async def test_a_step_whose_record_failed_half_way_is_recorded_once(model, tmp_path, redis, monkeypatch):
    measure, calls = Records._measure, itertools.count()

    def fail_once(records):
        if next(calls) == 2:
            raise SaltstreamError("The disk is full")
        return measure(records)

    monkeypatch.setattr(Records, "_measure", fail_once)
    settings = tiny_settings(model, tmp_path)
    with pytest.raises(SaltstreamError, match="disk is full"):
        await run_here(settings, redis)
    assert checkpoints.newest_good(tmp_path / "run")[1].position.step == 2
    await run_here(settings, redis)
    assert_accounted(settings, ROWS)


def test_a_replaced_trainer_cannot_finish_a_write_or_delete_anything(tmp_path):
    frozen, successor = RunFolder(tmp_path), RunFolder(tmp_path)
    frozen._show_life = lambda *_: None
    with frozen.owned(0.1), pytest.raises(Replaced), frozen.creating(tmp_path / "final") as staged:
        with successor.owned(0.1):
            successor.write_text("kept", "")
            with pytest.raises(Replaced):
                frozen.discard(tmp_path / "kept")
        staged.mkdir(parents=True)
    assert (tmp_path / "kept").exists() and not (tmp_path / "final").exists()


@pytest.mark.slow
def test_an_outside_worker_rides_through_a_kill_and_a_ctrl_c(model, tmp_path, start):
    settings = tiny_settings(
        model, tmp_path, LIVELY | {"generator.workers": 0, "trainer.checkpoint_every": 10}
    )
    trainer = start("trainer.main", *as_arguments(settings))
    url_file = tmp_path / "run" / "redis.url"
    wait_until(url_file.exists)
    worker = start("rollout.worker", "--run", "run", "--redis", url_file.read_text().strip())
    reach(settings, 1, trainer)
    assert "has a live trainer" in start("trainer.main", *as_arguments(settings)).wait(2)

    reach(settings, len(lines(settings, "metrics")) // 10 * 10 + 12, trainer)
    children = psutil.Process(trainer.popen.pid).children(recursive=True)
    trainer.signal(signal.SIGKILL)
    wait_until(lambda: not alive([c.pid for c in children]), 15)
    killed_at = len(lines(settings, "metrics"))

    trainer = start("trainer.main", *as_arguments(settings))
    reach(settings, killed_at + 1, trainer)
    assert "resuming after step" in trainer.output and " 0 groups kept" not in trainer.output
    trainer.signal(signal.SIGINT)
    output, stopped_at = trainer.wait(), len(lines(settings, "metrics"))
    assert f"Stopped after step {stopped_at}" in output and "Traceback" not in output
    assert checkpoints.newest_good(tmp_path / "run")[1].position.step == stopped_at

    settings["trainer.steps"] = stopped_at + 5
    assert f"resuming after step {stopped_at}" in start("trainer.main", *as_arguments(settings)).wait()
    worker.wait()
    assert_accounted(settings, ROWS)
    assert len({line["salt"].split(":")[1] for line in lines(settings, "ledger")}) == 2


@pytest.mark.slow
def test_sigterm_hands_a_workers_prompts_back_at_once(model, tmp_path, redis, start):
    changes = {"redis.url": redis.url, "generator.workers": 0, "redis.lease_s": 600, "env.args.pause": 999}
    start("trainer.main", *as_arguments(tiny_settings(model, tmp_path, changes)))
    worker = start("rollout.worker", "--run", "run", "--redis", redis.url)
    wait_until(lambda: redis.client.zcard("saltstream:run:running") == 2)
    worker.signal(signal.SIGTERM)
    worker.wait()
    assert not redis.client.zcard("saltstream:run:running")
    assert [entry["reason"] for entry in redis.entries("run", "prompts")].count("returned") == 2


@pytest.mark.slow
def test_the_trainer_exits_with_the_error_of_workers_that_keep_dying(model, tmp_path, start):
    (tmp_path / "fatal.py").write_text(
        "import os\ndef reward(completion, row):\n    print('Out of luck'); os._exit(3)"
    )
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}')
    changes = {
        "env.name": "fatal.py:reward",
        "data.train": "rows.jsonl",
        "env.processes": 0,
        "generator.max_restarts": 1,
        "redis.lease_s": 1,
    }
    output = start("trainer.main", *as_arguments(tiny_settings(model, tmp_path, changes))).wait(1)
    assert output.count("Restarting worker 0") == 1 and "Traceback" not in output
    assert "Out of luck" in output.partition("error: No worker is left")[2]
