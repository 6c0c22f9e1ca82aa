"""Installed as a user would, into an environment that has only torch, and run outside the checkout."""

import subprocess
import sys

import pytest

from scripts.share_torch import share_torch
from tests.support.runs import as_arguments, lines
from tests.support.servers import ROOT, Process

pytestmark = [pytest.mark.services, pytest.mark.timeout(1200)]


def test_the_demo_runs_from_a_wheel_and_from_a_git_url(model, tmp_path):
    def call(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    python = tmp_path / "venv/bin/python"
    call("git", "clone", "-q", ROOT, "source")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "source")
    call(sys.executable, "-m", "venv", "venv")
    share_torch(tmp_path / "venv")
    for index, source in enumerate([*tmp_path.glob("dist/*.whl"), f"git+{ROOT.as_uri()}"]):
        call(python, "-m", "pip", "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt", source)
        (demo,) = tmp_path.glob("venv/lib/*/site-packages/trainer/demo.toml")
        assert all(
            (demo.parents[1] / name / "py.typed").exists() for name in ("buffer", "rollout", "trainer")
        )

        settings = {"run.dir": str(tmp_path / f"run-{index}"), "model.name": model, "trainer.steps": 2}
        command = [python, "-m", "trainer.main", demo, *as_arguments(settings)]
        output = Process(command, tmp_path / "log", PYTHONPATH="", PATH="").wait(code=2)
        assert "redis-server is not on PATH. Install it (apt install" in output
        Process(command, tmp_path / "log", PYTHONPATH="").wait()
        assert len(lines(settings, "metrics")) == 2 and (tmp_path / f"run-{index}/report.html").exists()
        call(python, "-m", "pip", "uninstall", "-q", "-y", "saltstream")
