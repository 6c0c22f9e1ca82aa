"""The real verifiers package. Its pins conflict with ours, so `in_verifiers.py` has the tests, for another process."""

import subprocess
import sys

import pytest

from buffer.errors import ConfigError
from rollout.tasks.registry import load_task
from tests.support.servers import ROOT, child_environment
from tests.support.services import VERIFIERS


@pytest.mark.services
def test_with_the_real_package(tmp_path):
    path = f"{VERIFIERS}:{ROOT}/examples:{ROOT}/tests/rollout/tasks/task_sets:{ROOT}"
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", "tests/rollout/tasks/in_verifiers.py"]
    environment = child_environment(PYTHONPATH=path, HOME=str(tmp_path))
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr


def test_a_missing_package_gets_a_way_to_install_it(monkeypatch):
    monkeypatch.setenv("PRIME_INFERENCE_URL", "")
    with pytest.raises(ConfigError, match='pip install "verifiers==0.4.*--target'):
        load_task("verifiers:anything", {}, ".")
