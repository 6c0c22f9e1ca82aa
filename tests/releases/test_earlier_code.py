"""Tests that run an earlier release's own code, which they take from the repository's history."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.data import write_rows
from tests.support.runs import as_arguments, lines, run_here, tiny_settings
from tests.support.servers import ROOT, Process
from trainer.config.parse import build
from trainer.launch.eval_job import evaluate_model
from trainer.run_folder.episode_files import read_episodes

pytestmark = pytest.mark.slow

ORDER = """
import asyncio
import json, sys
from rollout.envs.registry import Tasks
from trainer.config.parse import from_arguments
from trainer.data.dataset import load_datasets

config = from_arguments(sys.argv[1:])
training, _ = load_datasets(config, Tasks(config.env, "."))
print(json.dumps([training.prompt_at(ticket).prompt_id for ticket in range(32)]))
"""


@pytest.fixture
def earlier(tmp_path):
    """Runs Python on the code of a release, and returns its output."""

    def python(release, *arguments, code=0):
        command = ["git", "archive", release, "buffer", "rollout", "trainer"]
        if (archive := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
            pytest.skip("needs the repository's history")
        (folder := tmp_path / release).mkdir(exist_ok=True)
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        process = Process([sys.executable, *arguments], folder / "log")
        try:
            return process.wait(code)
        finally:
            process.kill()

    return python


@pytest.mark.parametrize("release", ["5f534c7", "6e12994"])
async def test_its_worker_is_told_to_upgrade(model, tmp_path, redis, earlier, release):
    await run_here(tiny_settings(model, tmp_path, {"trainer.steps": 1}), redis)
    output = earlier(release, "-m", "rollout.worker", "--run=run", "--redis", redis.url, code=2)
    assert output == "error: This run's Redis data has format 2, from a newer Saltstream. Upgrade.\n"


async def test_its_run_keeps_its_order_and_hold_out_less_what_it_has_trained_on(
    model, tmp_path, redis, earlier
):
    """The second source shares half its prompts with the first, so the release trained on some that it held out."""
    prompts = {"a": [f"Question {n}?" for n in range(12)], "b": [f"Question {n}?" for n in range(6, 18)]}
    changes = {
        "env.name": "tests.support.tasks:letters",
        "data.train": [
            write_rows(tmp_path / f"{n}.jsonl", [{"prompt": p} for p in prompts[n]]) for n in "ab"
        ],
        "data.eval_fraction": 0.3,
        "run.seed": 5,
        "trainer.steps": 1,
        "trainer.batch_size": 8,
    }
    settings = tiny_settings(model, tmp_path, changes)
    earlier("6e12994", "-m", "trainer.main", *as_arguments(settings))
    order = json.loads(earlier("6e12994", "-c", ORDER, *as_arguments(settings)).splitlines()[-1])
    await run_here(settings | {"trainer.steps": 4}, redis)
    assert [line["prompt_id"] for line in lines(settings, "ledger")] == order

    def evaluated(folder, step):
        return {episode.prompt_id for episode in read_episodes(folder, step, evaluation=True)}

    def prompt(prompt_id):
        return prompts[prompt_id[0]][int(prompt_id[2:])]

    held_out, trained = evaluated(tmp_path / "run", 1), set(map(prompt, order))
    unseen = {prompt_id for prompt_id in held_out if prompt(prompt_id) not in trained}
    assert set() < evaluated(tmp_path / "run", 4) == unseen < held_out

    config = build(settings | {"model.name": f"{tmp_path}/run/final-step-1", "run.seed": 0})
    result = await asyncio.to_thread(evaluate_model, config)
    assert evaluated(Path(result["dir"]), 1) == unseen
