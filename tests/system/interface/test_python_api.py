"""Runs started from Python, and a trainer of the user's own."""

import re
import signal
import sys

import anyio
import msgspec
import pytest

import buffer
import trainer
from tests.support.rig import RUN, FakeEngine, Rig, prompt_at, rules, worker_spec
from tests.support.servers import ROOT, Process, wait_until
from tests.support.tasks import Chatter


def script(path, folder, *arguments):
    return Process([sys.executable, path, *arguments], folder / "script.log")


@pytest.mark.slow
def test_a_script_trains_on_a_reward_function_of_its_own(model, tmp_path):
    output = script(ROOT / "examples/from_python.py", tmp_path, model).wait()
    assert '"step":2' in output and "Finished" in output and (tmp_path / "runs/from-python/final").is_dir()


@pytest.mark.slow
def test_a_script_finds_a_task_beside_it_and_does_not_take_ctrl_c_for_the_end(model, tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/task.py").write_text("def reward(completion, row):\n    return len(completion)\n")
    settings = {
        "model.name": model,
        "data.train": str(ROOT / "examples/sums.jsonl"),
        "generator.max_new_tokens": 2,
    }
    (tmp_path / "scripts/go.py").write_text(
        f"import task, trainer\ntrainer.train({settings} | {{'env.name': task.reward}})\nprint('Went on')"
    )
    process = script(tmp_path / "scripts/go.py", tmp_path)
    wait_until(lambda: "/100" in process.output or not process.running)
    process.signal(signal.SIGINT)
    output = process.wait(code=-signal.SIGINT)
    assert "Stopped after step" in output and "\nWent on" not in output


def test_a_script_that_would_start_itself_again_is_told_how_to_guard_its_run(model, tmp_path):
    text = (ROOT / "examples/from_python.py").read_text()
    (tmp_path / "unguarded.py").write_text(text.replace('if __name__ == "__main__":', "if True:"))
    assert "Put its run under" in script(tmp_path / "unguarded.py", tmp_path, model).wait(code=1)


def test_settings_that_workers_could_not_use_raise_config_errors(model):
    with pytest.raises(buffer.ConfigError, match="top level of a file"):
        trainer.train({"model.name": model, "env.name": lambda completion, row: 0.0})
    with pytest.raises(buffer.ConfigError, match="cannot be a setting"):
        trainer.train({"model.name": model, "env.args": {"thing": object()}})
    with pytest.raises(buffer.ConfigError, match="data.eval has no effect"):
        trainer.plan({"model.name": model, "redis.url": "redis://unused", "data.eval": "rows.csv"})
    with pytest.raises(buffer.ConfigError, match="teacher has no effect"):
        trainer.plan({"model.name": model, "redis.url": "redis://unused", "teacher.name": model})
    with pytest.raises(buffer.ConfigError, match="needs redis.url"):
        trainer.plan({"model.name": model, "env.name": Chatter})


@pytest.mark.slow
def test_a_trainer_of_the_users_own_gets_bounded_batches_and_moves_the_workers_on(
    model, tmp_path, redis, start
):
    worker = start("rollout.worker", "--redis", redis.url, "--run", "own")
    output = script(ROOT / "examples/own_trainer.py", tmp_path, redis.url, model).wait()
    worker.wait()
    steps = re.findall(r"step (\d): groups from versions \[(\d), (\d)\]", output)
    assert len(steps) == 3 and all(
        int(step) - 1 - int(start) <= 1 for step, *starts in steps for start in starts
    )
    assert not (tmp_path / "runs/own/v0").exists() and not redis.client.keys("*:tokens:*")


async def test_a_step_that_publishes_no_version_is_an_error_and_not_a_hang(tmp_path, redis):
    spec = msgspec.json.encode(worker_spec(tmp_path)).decode()
    plan = buffer.Plan(redis.url, RUN, rules(3), prompt_at, spec)
    async with anyio.create_task_group() as tasks:
        await Rig(redis.url, plan.rules, tasks, prompt_at).add_worker(FakeEngine())
        with pytest.raises(buffer.SaltstreamError, match="Step 1 published no version"):
            async with buffer.open_run(plan, tmp_path) as run:
                async for _ in run.batches():
                    pass
        tasks.cancel_scope.cancel()
