"""`torchrun -m trainer.main`, with two CPU ranks."""

import signal
from pathlib import Path

import psutil
import pytest

from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, run_here, tiny_settings
from tests.support.servers import alive, torchrun, wait_until
from tests.support.tasks import ROWS
from trainer.audit import audit
from trainer.run_folder import checkpoints


@pytest.mark.slow
async def test_a_run_survives_a_dead_rank_and_a_stop_and_ends_on_one_rank(model, tmp_path, start, redis):
    changes = {f"{ASYNC}.max_staleness_steps": 1, "trainer.steps": 500, "trainer.checkpoint_every": 2}
    changes |= {"trainer.updates_per_batch": 2, "trainer.adam_betas": [0.9, 0.95]}
    settings = tiny_settings(model, tmp_path, changes | {"run.audit": True, "redis.url": redis.url})
    folder = Path(settings["run.dir"])

    job = start(*torchrun(2, "trainer.main", *as_arguments(settings), restarts=1), CUDA_VISIBLE_DEVICES="")
    wait_until(lambda: ("step   3/500" in job.output and checkpoints.saved(folder)) or not job.running)
    processes = psutil.Process(job.popen.pid).children(recursive=True)
    next(p for p in processes if p.environ().get("RANK") == "1").kill()
    wait_until(lambda: not alive([p.pid for p in processes]), 30)
    assert "error: Rank 0 stops: Another trainer rank has died" in job.output

    saved = int(checkpoints.saved(folder)[0].name[5:])
    wait_until(lambda: "/500" in job.output.partition("resuming after")[2] or not job.running)
    job.signal(signal.SIGINT)
    output = job.wait(code=1, seconds=60)  # torchrun's own code for a signal
    assert f"over 2 ranks, resuming after step {saved}" in output and "Stopped after step" in output
    stopped = len(lines(settings, "metrics"))
    assert checkpoints.saved(folder)[0].name == f"step-{stopped:06d}"

    settings["trainer.steps"] = stopped + 4
    await run_here(settings, redis)
    assert_accounted(settings, ROWS)
    result = audit(folder)
    assert result["ok"] and result["fresh"]["tokens"]

    job = start(*torchrun(2, "trainer.main", *as_arguments(settings)), CUDA_VISIBLE_DEVICES="")
    assert "This run finished" in job.wait()
