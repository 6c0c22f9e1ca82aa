"""Terminals close, disks fill, tasks print and their code is edited. A run outlasts that, or says what happened."""

import os
import shutil
import signal
import subprocess
import sys
import threading

import anyio
import pytest

from buffer.client.producer import Producer
from rollout.service import Worker
from rollout.tasks.code_files import code_files
from tests.support.data import write_rows
from tests.support.runs import ASYNC, Recorded, as_arguments, lines, run_here, tiny_settings
from tests.support.servers import Process, wait_until
from tests.trainer.report.folders import run_folder
from trainer.config.parse import build
from trainer.launch.run import run
from trainer.learner.learner_group import LearnerGroup
from trainer.run_folder import checkpoints


def with_task(model, folder, code, changes=None):
    (folder / "task.py").write_text(code)
    rows = write_rows(folder / "rows.jsonl", [{"prompt": f"Question {n}?", "n": n} for n in range(8)])
    return tiny_settings(
        model, folder, {"env.name": f"{folder}/task.py:task", "data.train": rows} | (changes or {})
    )


def shell(script, settings, folder):
    """Runs the trainer from `script`, in which it is "$@"."""
    command = [sys.executable, "-m", "trainer.main", *as_arguments(settings)]
    return Process([*script, "sh", *command], folder / "shell.log")


def test_a_tasks_code_is_its_file_and_the_users_modules_that_it_imports(
    tmp_path, tmp_path_factory, monkeypatch
):
    installed = tmp_path_factory.mktemp("installed")
    (installed / "library-1.0.dist-info").mkdir()
    (installed / "library.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(installed))
    files = {
        "walked.py": "import json, torch, rollout, library, near\ndef task():\n    from tools.deep import far",
        "near.py": "import walked",
        "tools/deep/far.py": "from ..other import x\nfrom . import beside",
        "tools/deep/beside.py": "",
        "tools/other.py": "",
        "tools/unused.py": "",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    for name in ("walked.py:task", "walked:task"):
        found = {str(file.relative_to(tmp_path)) for file in code_files(name, str(tmp_path))}
        assert found == files.keys() - {"tools/unused.py"}


HELD_BACK = """
import asyncio, os
import edited_neighbour

async def task(completion, row):
    score = edited_neighbour.SCORE
    while score == 1 and os.path.exists({hold!r}):
        await asyncio.sleep(0.05)
    return score
"""


def test_groups_that_other_code_scored_are_played_again(model, tmp_path, redis, monkeypatch):
    """One worker outlives the trainer, which is stopped with some groups buffered and others in flight."""
    changes = {
        f"{ASYNC}.max_staleness_steps": 3,
        f"{ASYNC}.pace": False,
        "env.processes": 0,
        "trainer.steps": 12,
    }
    changes |= {"redis.url": redis.url, "generator.workers": 0}
    settings = with_task(model, tmp_path, HELD_BACK.format(hold=str(tmp_path / "hold")), changes)
    (tmp_path / "edited_neighbour.py").write_text("SCORE = 1")

    def count(state):
        return redis.client.zcard(f"saltstream:run:{state}")

    def stop_with_work_left(learners, step):
        if step == 1:
            wait_until(lambda: count("ready") >= 2 and not count("running"))
            (tmp_path / "hold").touch()
        if step == 3:
            wait_until(lambda: count("running"))
            os.kill(os.getpid(), signal.SIGTERM)
        return update(learners, step)

    async def work():
        producer = Producer(redis.url, "run", "outside")
        await Worker(producer, Recorded).run(await producer.beat())
        await producer.connection.close()

    update, worker = LearnerGroup.update, threading.Thread(target=anyio.run, args=(work,), daemon=True)
    worker.start()
    with monkeypatch.context() as patch:
        patch.setattr(LearnerGroup, "update", stop_with_work_left)
        assert not run(build(settings))
    stopped_after = len(lines(settings, "metrics"))
    assert count("running") and count("ready") + count("spent")

    (tmp_path / "edited_neighbour.py").write_text("SCORE = 20")
    assert run(build(settings))
    worker.join()
    rewards = [line["reward_mean"] for line in lines(settings, "metrics")]
    assert rewards == [1] * stopped_after + [20] * (12 - stopped_after)


async def test_the_closing_line_counts_the_skips_of_the_whole_run(model, tmp_path, redis, caplog):
    caplog.set_level("INFO")
    code = "def task(completion, row):\n    return 1 / (row['n'] != 3)"
    settings = with_task(model, tmp_path, code, {"env.retries": 0})
    await run_here(settings, redis)
    await run_here(settings | {"trainer.steps": 5}, redis)
    ledger = [line["outcome"] for line in lines(settings, "ledger")]
    skipped = ledger.count("error")
    assert (
        skipped
        and f"Finished. {skipped} of {len(ledger)} prompts were skipped, {skipped} as error" in caplog.text
    )


STOPS_CHILDREN_LATE = """
import os, runpy, anyio
from trainer.launch.supervisor import _Child

async def late_stop(child, *grace, stop=_Child.stop):
    with anyio.CancelScope(shield=True):
        while os.path.exists("hold"):
            await anyio.sleep(0.05)
    await stop(child, *grace)

_Child.stop = late_stop
runpy.run_module("trainer.main", run_name="__main__")
"""


@pytest.mark.slow
def test_a_closed_terminal_saves_the_run_before_its_workers_have_stopped(model, tmp_path):
    settings = tiny_settings(model, tmp_path, {"trainer.steps": 10**4, "trainer.checkpoint_every": 0})
    (tmp_path / "hold").touch()
    trainer = Process([sys.executable, "-c", STOPS_CHILDREN_LATE, *as_arguments(settings)], tmp_path / "log")
    try:
        wait_until(lambda: lines(settings, "metrics") or not trainer.running)
        trainer.signal(signal.SIGHUP)
        wait_until(lambda: "Stopping" in trainer.output or not trainer.running)
        trainer.signal(signal.SIGHUP)
        wait_until(lambda: checkpoints.saved(tmp_path / "run") or not trainer.running)
        (tmp_path / "hold").unlink()
        assert f"Stopped after step {checkpoints.newest_step(tmp_path / 'run')}." in trainer.wait()
    finally:
        trainer.kill()


TALKATIVE = """
import os, signal

def task(completion, row):
    print("x" * 2**22)
    os.kill(int(open("trainer.pid").read()), signal.SIGHUP)
    with open("largest", "a") as file:
        print(os.path.getsize("run/logs/worker-0.log"), file=file)
    return len(completion)
"""


@pytest.mark.slow
def test_a_run_under_nohup_with_no_stdout_outlasts_sighup_and_a_task_that_prints(model, tmp_path):
    settings = with_task(model, tmp_path, TALKATIVE)
    trainer = shell(["sh", "-c", 'echo $$ > trainer.pid; trap "" HUP; exec "$@" >&-'], settings, tmp_path)
    try:
        assert "Finished." in (output := trainer.wait()) and "Traceback" not in output
    finally:
        trainer.kill()
    sizes = list(map(int, (tmp_path / "largest").read_text().split()))
    assert len(sizes) >= 32 and 2**22 < max(sizes) <= 2**24
    assert sum(path.stat().st_size for path in tmp_path.glob("run/logs/worker-0.*")) <= 2**25


@pytest.mark.parametrize(("output", "code"), [(">&-", 0), ("> /dev/full", 1)])
def test_a_command_whose_output_goes_nowhere_shows_no_traceback(tmp_path, output, code):
    (tmp_path / "run.json").write_text('{"format": 3, "run_id": "id", "locked": {"run.name": "\\"mine\\""}}')
    command = Process(["sh", "-c", f'"$0" -m buffer.status . {output}', sys.executable], tmp_path / "log")
    assert command.wait(code).partition(" (")[0] == "error: The disk is full" * code


def on_small_disk(script):
    """`disk` is then a file system of 16 MB, which only the script's processes see."""
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*command, "mount -t tmpfs none /tmp"]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    return [*command, f"mkdir disk && mount -t tmpfs -o size=16m none disk && {script}"]


FILLS_THE_DISK = """
import subprocess

def task(completion, row):
    subprocess.run("cat /dev/zero >> disk/filler", shell=True, stderr=subprocess.DEVNULL)
    return len(completion)
"""


@pytest.mark.slow
def test_a_disk_that_fills_under_the_private_redis_is_named_at_once(model, tmp_path):
    changes = {"run.dir": "disk/run", "redis.timeout_s": 3600, "trainer.batch_size": 16}
    trainer = shell(on_small_disk('exec "$@"'), with_task(model, tmp_path, FILLS_THE_DISK, changes), tmp_path)
    try:
        assert "error: The disk is full, so " in (output := trainer.wait(1)) and "Traceback" not in output
    finally:
        trainer.kill()
    assert "disk/run/redis was not written" in output


WRITES_ON_A_FULL_DISK = """
import torch
from pathlib import Path
from buffer.errors import SaltstreamError
from trainer.distributed.tensor_files import save_tensors
from trainer.run_folder.folder import RunFolder

folder = RunFolder(Path("disk/run"))
try:
    with folder.owned(1), folder.creating(folder.path / "final") as staged:
        save_tensors({"weight": torch.zeros(2**23)}, staged)
except SaltstreamError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_disk_that_is_too_small_for_the_weights_or_the_report_is_named(tmp_path):
    run_folder(tmp_path / "run", {1: {}})
    (tmp_path / "write.py").write_text(WRITES_ON_A_FULL_DISK)
    script = '"$0" write.py; cat /dev/zero > disk/filler; "$0" -m trainer.report run --output disk/page.html'
    output = Process([*on_small_disk(script), sys.executable], tmp_path / "log").wait(1)
    assert output.count("The disk is full, so disk/") == 2 and "Traceback" not in output
