"""`python -m trainer.play`, with someone at the debugger."""

import subprocess
import sys

import pytest

from tests.support.runs import as_arguments, tiny_settings
from tests.support.servers import child_environment

pytestmark = pytest.mark.slow

TASK = """
import signal

def reward(completion, n):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as math-verify does
    print("Scoring", n)
    if n == 1:
        breakpoint()
    return 1 / (3 - n)
"""


@pytest.fixture
def play(model, tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "rows.jsonl").write_text(
        "".join(f'{{"prompt": "Row {n}?", "n": {n}}}\n' for n in range(1, 5))
    )
    changes = {"env.name": "task.py:reward", "data.train": "rows.jsonl", "env.timeout_s": 0.5}

    def play(typed, *flags):
        command = [
            sys.executable,
            "-m",
            "trainer.play",
            *as_arguments(tiny_settings(model, tmp_path, changes)),
            *flags,
        ]
        options = {
            "cwd": tmp_path,
            "env": child_environment(),
            "capture_output": True,
            "text": True,
            "timeout": 200,
        }
        return subprocess.run(command, input=typed, **options)

    return play


def test_print_and_breakpoint_work_on_real_replies_and_nothing_is_kept(play, tmp_path):
    typed = "import time; time.sleep(1)\np f'{n} is in scope, with {type(completion).__name__}'\nc\nc\n"
    done = play(typed, "--prompts", "3", "--samples", "2")
    assert done.returncode == 1 and "ZeroDivisionError" in done.stdout, done.stderr
    assert "1 is in scope, with str" in done.stdout and done.stdout.count("Reward 0.5") == 2
    assert [done.stdout.count(f"Scoring {n}") for n in range(1, 5)] == [2, 2, 2, 0]
    assert done.stdout.count("assistant | ") == 6 and "user | Row 2?" in done.stdout
    assert not (tmp_path / "run").exists()


def test_quitting_the_debugger_ends_the_command(play):
    done = play("q\n")
    assert (done.returncode, done.stdout.count("Scoring")) == (1, 1)
    assert "Stopped from the debugger" in done.stderr and "Traceback" not in done.stderr
