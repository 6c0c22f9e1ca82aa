"""--help, --version, --check and progress."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.support.runs import as_arguments, tiny_settings
from trainer.config.schema import SETTINGS
from trainer.monitoring.progress import Progress


@pytest.mark.parametrize(
    "module",
    [
        "trainer.main",
        "trainer.audit",
        "trainer.evaluate",
        "trainer.play",
        "trainer.report",
        "rollout.worker",
        "rollout.vllm_server",
        "buffer.status",
    ],
)
def test_help_and_version_load_no_model_library(module, start):
    assert start(module, "--version").wait().strip() == f"saltstream {metadata.version('saltstream')}"
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", module, "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0 and f"python -m {module}" in result.stdout
    assert not re.search(r"\| +(torch|transformers|pyarrow)$", result.stderr, re.MULTILINE)


def test_help_has_every_setting_with_its_default_and_meaning(start):
    output = start("trainer.main", "--help").wait()
    assert "generator.use_cache_salt = true" in output and "redis.url = unset" in output
    assert all(f"  {name} = " in output and setting.help in output for name, setting in SETTINGS.items())


def test_check_plays_the_task_and_writes_nothing(model, tmp_path, start, redis):
    settings = tiny_settings(model, tmp_path, {"redis.url": redis.url})
    checks = [
        start("trainer.main", *as_arguments(settings | changes), "--check")
        for changes in ({}, {"env.name": "tests.support.tasks:Broken"})
    ]
    output = checks[0].wait()
    assert "10 prompts to train on" in output and "took 2 turns" in output and "All checks passed" in output
    assert "no such column" in checks[1].wait(code=2)
    assert not Path(settings["run.dir"]).exists() and not redis.client.keys()


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_has_an_eta_on_a_terminal_only(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    progress = Progress(20)
    for step, seconds in enumerate([100, 8, 12], 1):
        progress.step(
            {"step": step, "step_seconds": seconds, "reward_mean": 0, "staleness_max": 1, "cache_hit_rate": 1}
        )
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.endswith("[#.........] ETA 0:02:50" if terminal else "cache hits 100%  12.0 s")


def test_status_does_not_run_a_trainer_py_of_the_users(start, tmp_path):
    (tmp_path / "trainer.py").write_text("raise SystemExit('my own trainer')")
    assert "usage: python -m buffer.status" in start("buffer.status", "--help").wait()
