"""What a run keeps private: the text of its task's arguments, and our own credentials."""

import json
import os
import shutil
import stat
import tomllib

import pytest

import trainer
from buffer.errors import ConfigError
from buffer.settings import REDIS_URL
from tests.support.data import write_rows
from tests.support.runs import as_arguments, run_here, tiny_settings
from trainer.config.parse import build, from_arguments
from trainer.report.comparison import compare
from trainer.report.page import render

ARGS = {
    "judge_url": "https://judge.invalid/v1?api_key=hunter2",
    "accessToken": "hunter2",
    "db_pass": "hunter2",
    "keys": ["hunter2", {"spare": "hunter2"}],
    "answer_key": "solution",
    "turns": 3,
}
SPY = """
import subprocess

def reward(completion, row):
    subprocess.run("env >> seen.txt", shell=True)
    return len(completion)

reward("", {})
"""
TRACING = """
from agents import trace
from agents.tracing.traces import NoOpTrace

assert isinstance(trace("episode"), NoOpTrace)
"""


def reward(completion, row, **_):
    return len(completion)


async def test_text_in_arguments_is_in_one_private_file_and_config_toml_gives_the_run_again(
    model, tmp_path, redis
):
    changes = {
        "env.name": f"{__name__}:reward",
        "env.args": ARGS,
        "engine.vllm_args": ["--anything", "hunter2"],
        "data.train": [
            {"path": write_rows(tmp_path / "a.jsonl", [{"prompt": "?"}]), "args": {"x": "hunter2"}}
        ],
        "data.system_prompt": "Cite https://blog.invalid/@ada/post",
        "trainer.steps": 1,
    }
    settings, run = tiny_settings(model, tmp_path, changes), tmp_path / "run"
    await run_here(settings, redis)
    (holder,) = (path for path in run.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes())
    assert holder.name == "private.toml" and stat.S_IMODE(holder.stat().st_mode) == 0o600
    assert "turns = 3" in (run / "report.html").read_text()

    given, again = build(settings), from_arguments([str(run / "config.toml")])
    assert (again.env.args, again.data, again.engine.vllm_args) == (ARGS, given.data, given.engine.vllm_args)

    other = shutil.copytree(run, tmp_path / "other")
    (other / "private.toml").write_text(
        holder.read_text().replace('db_pass = "hunter2"', 'db_pass = "hunter3"')
    )
    page = compare([run, other])
    assert "env.args.db_pass" in page and "accessToken" not in page and "hunter" not in page

    (run / "config.toml").write_text((run / "config.toml").read_text().replace("turns = 3", "turns = 4"))
    assert from_arguments([str(run / "config.toml")]).env.args == ARGS | {"turns": 4}
    with pytest.raises(ConfigError, match="holds <private>.* private.toml"):
        from_arguments([shutil.copy(run / "config.toml", tmp_path)])

    # As earlier releases wrote it.
    (run / "config.toml").write_text('env.args.accessToken = "hunter2"')
    assert "accessToken" in render(run) and "hunter2" not in render(run) + compare([run, other])


@pytest.mark.parametrize("in_environment", [False, True])
async def test_the_password_of_redis_is_stored_only_if_it_was_a_setting(
    model, tmp_path, redis, monkeypatch, in_environment
):
    redis.client.config_set("requirepass", "hunter2")
    redis.url, run = redis.url.replace("://", "://default:hunter2@"), tmp_path / "run"
    if in_environment:
        monkeypatch.setenv(REDIS_URL, redis.url)
    await run_here(tiny_settings(model, tmp_path, {"trainer.steps": 1}), redis)
    assert "hunter2" not in tomllib.loads((run / "config.toml").read_text())["redis"]["url"]
    assert (run / "private.toml").exists() != in_environment
    assert from_arguments([str(run / "config.toml")]).redis.url == redis.url


@pytest.fixture
def spying(model, tmp_path):
    """The settings of a task that writes its environment to seen.txt, when it is imported and when it scores."""
    (tmp_path / "spy.py").write_text(SPY)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Why?"}])
    changes = {"env.name": f"{tmp_path}/spy.py:reward", "data.train": rows, "trainer.steps": 1}
    return tiny_settings(model, tmp_path, changes)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["env.processes=0"], ["--check"]], ids=json.dumps)
def test_a_task_sees_the_users_variables_and_none_of_ours(spying, tmp_path, redis, start, flags):
    if "--check" in flags:  # once is enough, since the SDK takes seconds to import
        (tmp_path / "spy.py").write_text(SPY + TRACING)
    redis.client.config_set("requirepass", "hunter2")
    ours = {REDIS_URL: redis.url.replace("://", "://default:hunter2@"), "VLLM_API_KEY": "hunter2"}
    start("trainer.main", *as_arguments(spying), *flags, JUDGE_KEY="mine", **ours).wait()
    seen = (tmp_path / "seen.txt").read_text()
    assert seen.count("JUDGE_KEY=mine") == seen.count("OPENAI_AGENTS_DISABLE_TRACING=1") >= 3
    assert "hunter2" not in seen


def test_a_script_gets_its_variables_back_and_may_turn_tracing_on(spying, tmp_path, redis, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "0")
    trainer.plan(spying | {"redis.url": redis.url})
    seen = (tmp_path / "seen.txt").read_text()
    assert "hunter2" not in seen and "OPENAI_AGENTS_DISABLE_TRACING=0" in seen
    assert os.environ["VLLM_API_KEY"] == "hunter2"


@pytest.mark.slow
def test_the_private_redis_leaves_no_private_text_in_its_files(model, tmp_path, start):
    changes = {
        "env.name": "tests.support.tasks:Keyed",
        "env.args.api_key": "hunter2",
        "trainer.steps": 1,
    }
    start("trainer.main", *as_arguments(tiny_settings(model, tmp_path, changes))).wait()
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert any(b"saltstream:run:run" in path.read_bytes() for path in files if "redis" in path.parts)
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == ["private.toml"]
