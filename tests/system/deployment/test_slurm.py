"""recipes/slurm.sh on a real Slurm."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import redis

from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, tiny_settings
from tests.support.servers import NO_COMPILING, ROOT, VLLM_PYTHON, running, wait_until
from tests.support.slurm import Slurm
from tests.support.tasks import ROWS
from trainer.audit import audit
from trainer.config.parse import from_arguments
from trainer.launch.redis_server import REDIS_HOST, private_redis
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.state import private_redis_url

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1500)]


class Job:
    def __init__(self, slurm, folder, settings, *flags, **environment):
        self.slurm, self.settings, self._log = slurm, settings, folder / "job.log"
        (folder / "run.toml").write_text("\n".join(as_arguments(settings)))
        command = [
            "sbatch",
            "--parsable",
            f"--output={self._log}",
            *flags,
            ROOT / "recipes/slurm.sh",
            "run.toml",
        ]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.id = slurm(*command, cwd=folder, PATH=path, **environment)
        assert self.id.isdecimal(), self.id

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    @property
    def state(self):
        return re.search(r"JobState=(\w+)", self.slurm("scontrol", "show", "job", self.id))[1]

    def reaches(self, *states):
        wait_until(lambda: self.state in (*states, "FAILED", "COMPLETED", "TIMEOUT"), 400, states[0])
        assert self.state in states, self.output

    def trains(self, steps):
        wanted = len(lines(self.settings, "metrics")) + steps
        wait_until(
            lambda: len(lines(self.settings, "metrics")) >= wanted or self.state == "FAILED", 400, "steps"
        )
        assert self.state == "RUNNING", self.output

    def starts_again(self):
        """Slurm would hold a requeued job back for two minutes. It cannot start one in the second that it ended."""
        self.reaches("PENDING")
        self.slurm("scontrol", "update", f"JobId={self.id}", "StartTime=now+3")

    def processes(self, node=None):
        def is_ours(process):
            variables = process.info["environ"] or {}
            is_job = variables.get("SLURM_CONF") == self.slurm.environment["SLURM_CONF"]
            return is_job and "SLURM_STEP_ID" in variables and node in (None, variables["SLURMD_NODENAME"])

        return list(filter(is_ours, psutil.process_iter(["environ"])))

    def loses(self, node):
        """A dead node falls silent. Its step ends only when Slurm gives the node up."""
        for process in (silent := self.processes(node)):
            process.suspend()
        self.slurm("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")
        wait_until(lambda: f"Node failure on {node}" in self.output, 60, "Slurm to give the node up")
        for process in silent:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def assert_right(self):
        self.reaches("COMPLETED")
        assert_accounted(self.settings, ROWS)
        result = audit(Path(self.settings["run.dir"]))
        assert result["ok"] and result["fresh"]["tokens"]
        wait_until(lambda: not self.processes(), 30, "its processes to end")


def settings_for(model, folder, steps):
    changes = {
        "run.audit": True,
        f"{ASYNC}.max_staleness_steps": 1,
        "trainer.steps": steps,
        "redis.lease_s": 5,
    }
    return tiny_settings(model, folder, changes | {"trainer.checkpoint_every": 0, "env.args.pause": 0.5})


def test_a_run_goes_on_through_the_time_limit_and_a_preemption(model, tmp_path):
    settings = settings_for(model, tmp_path, 80) | {"trainer.context_parallel": 2}
    with Slurm(tmp_path / "slurm", 2) as slurm:
        job = Job(slurm, tmp_path, settings, "--time=30", SALTSTREAM_RANKS_PER_NODE="2")
        job.trains(2)
        assert not running(urlsplit(private_redis_url(tmp_path / "run")).password)
        slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")  # so that the warning is due
        job.reaches("PENDING")
        slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=30")
        stops = [len(lines(settings, "metrics"))]
        job.starts_again()
        job.trains(2)
        slurm("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
        job.starts_again()
        stops.append(len(lines(settings, "metrics")))
        job.assert_right()
    assert "Traceback" not in job.output and "time is nearly up" in job.output and "PREEMPTION" in job.output
    assert re.findall(r"over 2 ranks, resuming after step (\d+)", job.output) == list(map(str, stops))


def test_a_task_of_an_array_goes_on_after_a_grace_time_and_a_dead_rank(model, tmp_path):
    settings = settings_for(model, tmp_path, 30) | {"trainer.checkpoint_every": 3}
    with Slurm(tmp_path / "slurm", 2) as slurm:
        job = Job(slurm, tmp_path, settings, "--partition=gentle", "--array=7")
        job.trains(1)
        slurm("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
        job.starts_again()
        stopped = len(lines(settings, "metrics"))
        job.trains(5)
        next(one for one in job.processes("n0") if one.environ().get("RANK") == "0").kill()
        job.starts_again()
        job.assert_right()
    assert f"resuming after step {stopped} " in job.output and job.output.count("Requeuing the job") == 2


async def test_the_private_redis_follows_its_job_to_another_host(tmp_path, monkeypatch):
    with (folder := RunFolder(tmp_path)).owned(10):
        for host in ("127.0.0.2", "127.0.0.3"):
            monkeypatch.setenv(REDIS_HOST, host)
            async with private_redis(folder, 10):
                url = private_redis_url(tmp_path)
                assert urlsplit(url).hostname == host and redis.Redis.from_url(url).ping()


def test_a_node_of_engines_that_dies_costs_only_its_groups(model, tmp_path):
    with Slurm(tmp_path / "slurm", 4) as slurm:
        job = Job(slurm, tmp_path, settings := settings_for(model, tmp_path, 40), "--nodes=4")
        wait_until(
            lambda: len({line["worker"] for line in lines(settings, "ledger")}) == 2, 400, "both nodes"
        )
        job.loses("n3")
        job.assert_right()
    assert "Training on n0, n1" in job.output and "over 2 ranks" in job.output
    assert "The engines on n3 have ended" in job.output and "resuming" not in job.output


def test_engines_are_started_again_and_a_job_that_has_lost_them_all_is_requeued(model, tmp_path):
    settings = settings_for(model, tmp_path, 30) | {"generator.max_restarts": 1}
    with Slurm(tmp_path / "slurm", 2) as slurm:
        job = Job(slurm, tmp_path, settings)
        job.trains(1)
        next(one for one in job.processes("n1") if "--engines" in one.cmdline()).kill()
        job.trains(5)  # more than were buffered
        job.loses("n1")
        job.starts_again()
        stopped = len(lines(settings, "metrics"))
        slurm("scontrol", "update", "NodeName=n1", "State=RESUME")
        job.assert_right()
    assert "No node is left to generate" in job.output and f"resuming after step {stopped} " in job.output


def test_vllm_listens_on_its_own_node_alone_and_a_cancelled_job_stays_away(model, tmp_path):
    settings = settings_for(model, tmp_path, 900) | {
        "engine.devices": ["cpu"],
        "engine.vllm_python": str(VLLM_PYTHON),
    }
    with Slurm(tmp_path / "slurm", 2) as slurm:
        job = Job(slurm, tmp_path, settings, **NO_COMPILING)
        job.trains(2)
        # Slurm's own programs hand each step a port, and vLLM renames its processes, which hides their environment.
        [node] = [one for one in job.processes("n1") if "--engines" in one.cmdline()]
        sockets = [
            (one.name(), each) for one in node.children(recursive=True) for each in one.net_connections()
        ]
        listening = {(name, each.laddr.ip) for name, each in sockets if each.status == "LISTEN"}
        assert {address for _, address in listening} == {"127.0.0.1"}, listening
        slurm("scancel", job.id)
        job.reaches("CANCELLED")
    stored = from_arguments([str(tmp_path / "run" / "config.toml")])
    assert (stored.engine.devices, stored.generator.workers) == (["cpu"], 1)
    assert "Stopped after step" in job.output and "Requeuing" not in job.output


def test_a_job_that_cannot_work_is_not_requeued(model, tmp_path):
    with Slurm(tmp_path / "slurm", 2) as slurm:
        job = Job(slurm, tmp_path, settings_for(model, tmp_path, 9) | {"data.train": "absent.jsonl"})
        job.reaches("FAILED")
    assert "absent.jsonl" in job.output and "not requeued" in job.output and "Traceback" not in job.output
