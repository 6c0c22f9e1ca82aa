"""`python -m buffer.status RUN_DIR`, on a real trainer's folder."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from buffer.errors import ConfigError, SaltstreamError
from buffer.settings import REDIS_URL
from tests.support.runs import as_arguments, lines, tiny_settings
from tests.support.servers import wait_until
from trainer.config.parse import build
from trainer.run_folder.config_files import to_toml
from trainer.run_folder.episode_files import kept_steps, read_episodes
from trainer.run_folder.folder import RunFolder
from trainer.status.__main__ import main

IDENTITY = {"format": 3, "run_id": "id", "locked": {"run.name": '"mine"'}}


@pytest.fixture
def status(monkeypatch, capsys):
    def status(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["status", *map(str, arguments)])
        assert main() == code
        return capsys.readouterr().out

    monkeypatch.delenv(REDIS_URL, raising=False)
    return status


@pytest.fixture
def folder(tmp_path):
    """Of a run at step 3 of 8, with a checkpoint at step 2 and a torn line of metrics."""
    path = tmp_path / "moved"
    (path / "checkpoints/step-000002").mkdir(parents=True)
    (path / "run.json").write_text(json.dumps(IDENTITY))
    (path / "metrics.jsonl").write_text('{"step": 2}\n{"step": 3}\n{"step": 4, "re')
    (path / "config.toml").write_text("[trainer]\nsteps = 8\n")
    return path


def test_it_says_how_a_run_ended_and_where_it_resumes(status, folder):
    assert status(folder).splitlines() == [
        "Run mine: step 3 of 8",
        "",
        "The run stopped after step 3; the same command resumes it after step 2.",
    ]
    with RunFolder(folder).owned(1):
        assert "starting, stopping or frozen" in status(folder)
        assert json.loads(status(folder, "--json"))["ended"] is None
        killed = shutil.copytree(folder, folder.with_name("killed"))  # the same files, and nobody's lock
    assert "died after step 3" in status(killed) and "probably killed" in status(killed, "--watch")
    assert status(killed, "--alive", "trainer", code=1) == ""

    assert "stopped after step 3" in status(folder)
    with pytest.raises(SaltstreamError), RunFolder(folder).owned(1):
        raise SaltstreamError("The disk is full\x1b[2J")
    assert r"Its error: The disk is full\x1b[2J" in status(folder)
    state = json.loads(status(folder, "--json"))
    assert (state["run"], state["ended"], state["step"], state["finished"]) == ("mine", "died", 3, False)
    with RunFolder(folder).owned(1):
        pass
    assert "stopped after step 3" in status(folder)

    (folder / "run.json").write_text(json.dumps(IDENTITY | {"finished_step": 8}))
    assert "finished at step 8" in status(folder) and json.loads(status(folder, "--json"))["finished"]


def test_the_password_of_the_users_own_redis_comes_from_the_environment(status, folder, redis, monkeypatch):
    url = redis.url.replace("://", "://default:hush@")
    settings = {"model.name": "any", "env.name": "stock", "redis.url": url}
    (folder / "config.toml").write_text(to_toml(build(settings)))
    redis.client.hset("saltstream:mine:run", "trainer_deadline", 9 * 10**12)
    redis.client.config_set("requirepass", "hush")
    with RunFolder(folder).owned(1):
        monkeypatch.setenv(REDIS_URL, f"{url}/1")  # not this run's, so it is not used
        with pytest.raises(ConfigError, match=rf"denied access.*\${REDIS_URL}, or with --redis"):
            status(folder)
        assert "Groups: 0 in flight" in status(folder, "--redis", url)
        monkeypatch.setenv(REDIS_URL, url)
        assert status(folder, "--alive", "trainer") == status("--run", "mine", "--alive", "trainer") == ""
        redis.stop()
        assert "Cannot reach Redis" in (text := status(folder)) and "hush" not in text


@pytest.mark.parametrize(
    ("name", "text"), [("run.json", "{"), ("run.json", '{"locked": {}}'), ("config.toml", "[trainer")]
)
def test_a_damaged_folder_is_named(status, folder, name, text):
    (folder / name).write_text(text)
    with pytest.raises(ConfigError, match=f"{name} is damaged"):
        status(folder)
    with pytest.raises(ConfigError, match="is not a run folder"):
        status(folder.parent)


@pytest.mark.slow
def test_it_follows_a_real_run_that_is_killed_stopped_and_finished(status, model, tmp_path, start):
    changes = {"run.name": "mine", "trainer.steps": 1000, "trainer.checkpoint_every": 0, "env.processes": 0}
    settings = tiny_settings(model, tmp_path, changes)
    folder = Path(settings["run.dir"])

    def ended():
        state = json.loads(status(folder, "--json"))
        assert state.keys() == live.keys() and state["step"] == len(lines(settings, "metrics"))
        return state["ended"]

    trainer = start("trainer.main", *as_arguments(settings))
    wait_until(lambda: len(lines(settings, "metrics")) >= 20)
    live = json.loads(status(folder, "--json"))
    assert live["run"] == "mine" and live["trainer_live"] and live["workers"] and live["ended"] is None
    trainer.kill()
    assert ended() == "died" and "starts it again" in status(folder)
    assert len([read_episodes(folder, step) for step in kept_steps(folder)]) >= 20

    trainer = start("trainer.main", *as_arguments(settings))
    wait_until(lambda: " 1/1000" in trainer.output)
    trainer.signal(signal.SIGINT)
    trainer.wait()
    step = len(lines(settings, "metrics"))
    assert ended() == "stopped" and f"resumes it after step {step}" in status(folder)
    assert kept_steps(folder) == list(range(1, step + 1))

    trainer = start("trainer.main", *as_arguments(settings | {"trainer.steps": step + 3}))
    wait_until(lambda: json.loads(status(folder, "--json"))["ended"] is None)
    assert f"finished at step {step + 3}" in status(folder, "--watch").splitlines()[-2]
    assert ended() == "finished"
