"""Seeded faults against real processes: a trainer, its Redis, its worker and an outside worker."""

import random
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import redis as redis_py

from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, tiny_settings
from tests.support.servers import wait_until
from tests.support.tasks import ROWS
from trainer.audit import audit

LEASE = 2
FAULTS = [
    *(
        (fault, victim)
        for fault in ("kill", "freeze")
        for victim in ("own worker", "outside worker", "redis", "trainer")
    ),
    ("cut", "connections"),
    ("replace", "trainer"),
    ("restore", "folder"),
]
PATCH_FAULTS = [
    ("kill in mid-patch", "trainer"),
    ("kill in mid-patch", "outside worker"),
    ("restore", "folder"),
]
PATCHES = {"model.dtype": "bfloat16", "trainer.lr": 1e-6, "weights.full_every": 5}
AUDITED = {"run.audit": True}  # the other runs have clean-up of old weights instead
IMAGES = AUDITED | {"env.name": "tests.support.tasks:UnrulyLooker", "env.timeout_s": 10}
SOAK = [pytest.mark.soak, pytest.mark.timeout(1800)]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Chaos:
    def __init__(self, settings, start, rng):
        self.settings, self.start, self.rng = settings, start, rng
        self.url_file = Path(settings["run.dir"]) / "redis.url"
        self.wrapper = ["tests.system.failures.mid_patch"] if settings["model.dtype"] == "bfloat16" else []
        self.start_trainer()
        wait_until(self.url_file.exists)
        self.url = self.url_file.read_text().strip()
        self.start_worker()

    def start_trainer(self):
        self.trainer = self.start(*self.wrapper, "trainer.main", *as_arguments(self.settings))

    def start_worker(self):
        self.worker = self.start(
            *self.wrapper, "rollout.worker", "--run=run", "--redis", self.url, "--wait=120"
        )

    def await_steps(self, count):
        wait_until(lambda: self.steps() or not self.trainer.running, what="the trainer's first step")
        before = self.steps()
        wait_until(lambda: self.steps() >= before + count or not self.trainer.running, what="progress")
        assert self.trainer.running, self.trainer.output
        assert self.worker.running, self.worker.output

    def steps(self):
        return self.trainer.output.count("  reward ")

    def find(self, victim):
        if victim in ("trainer", "outside worker"):
            return psutil.Process((self.trainer if victim == "trainer" else self.worker).popen.pid)
        for child in psutil.Process(self.trainer.popen.pid).children():
            with suppress(psutil.Error):
                if (
                    child.name().startswith("redis" if victim == "redis" else "python")
                    and child.status() != "zombie"
                ):
                    return child
        return None

    def restore_folder(self):
        """Back the run folder up, Redis's data included, train on, and put the backup in its place."""
        folder, trainer = self.url_file.parent, self.find("trainer")
        backup = folder.with_name("backup")
        trainer.suspend()  # so that the copy is of one instant
        wait_until(lambda: trainer.status() == psutil.STATUS_STOPPED)
        shutil.copytree(folder, backup, ignore=shutil.ignore_patterns("logs"))
        trainer.resume()
        self.await_steps(3)
        children = trainer.children(recursive=True)
        trainer.kill()
        wait_until(lambda: not any(map(is_alive, children)), what="the trainer's children to end")
        (folder / "logs").rename(backup / "logs")
        shutil.rmtree(folder)
        backup.rename(folder)
        self.start_trainer()

    def kill_in_mid_patch(self, victim):
        process, module = (
            (self.trainer, "trainer.main") if victim == "trainer" else (self.worker, "rollout.worker")
        )
        (process.log.parent / module).touch()
        process.wait(-signal.SIGKILL)
        self.start_trainer() if victim == "trainer" else self.start_worker()

    def inflict(self, fault, victim):
        if fault == "kill in mid-patch":
            self.kill_in_mid_patch(victim)
            return
        if fault == "restore":
            self.restore_folder()
            return
        if fault == "cut":
            for _ in range(20):
                with redis_py.from_url(self.url) as client, suppress(redis_py.ConnectionError):
                    client.client_kill_filter(_type="normal")
                time.sleep(self.rng.random() / 20)
            return
        process = wait_until(lambda: self.find(victim), what=victim)
        if fault == "kill":
            process.kill()
            {"trainer": self.start_trainer, "outside worker": self.start_worker}.get(victim, lambda: None)()
            return
        process.suspend()
        if fault == "replace":
            frozen = self.trainer
            self.start_trainer()
            self.await_steps(1)
            process.resume()
            assert "Another trainer took over" in frozen.wait(1)
            return
        time.sleep(self.rng.choice([0.3, 1.5, 2.5]) * LEASE)
        with suppress(psutil.NoSuchProcess):  # the trainer kills its own worker if that stays frozen
            process.resume()


@pytest.mark.parametrize(
    ("seed", "faults", "kind"),
    [
        pytest.param(0, FAULTS, AUDITED, marks=pytest.mark.slow, id="float32"),
        pytest.param(3, PATCH_FAULTS, PATCHES, marks=pytest.mark.slow, id="patches"),
        pytest.param(5, FAULTS, IMAGES, marks=SOAK, id="images"),
        pytest.param(1, FAULTS * 6, AUDITED, marks=SOAK, id="long float32"),
        pytest.param(2, FAULTS * 2, {f"{ASYNC}.on_stale": "requeue"}, marks=SOAK, id="long requeue"),
        pytest.param(4, (FAULTS + PATCH_FAULTS) * 2, PATCHES, marks=SOAK, id="long patches"),
    ],
)
def test_every_prompt_is_trained_on_once_whatever_is_killed(
    model, vision_model, tmp_path, start, seed, faults, kind
):
    model = vision_model("qwen3_vl") if kind == IMAGES else model
    changes = {
        "generator.max_restarts": 10,
        "redis.lease_s": LEASE,
        "env.name": "tests.support.tasks:Unruly",
        "env.args.pause": 0.5,
        "env.args.folder": str(tmp_path),
        "env.timeout_s": 2,
        "env.retries": 100,
        "trainer.steps": 10**5,
        "trainer.lr": 3e-4,
        "trainer.checkpoint_every": 3,
        f"{ASYNC}.max_staleness_steps": 2,
    }
    settings, rng = tiny_settings(model, tmp_path, changes | kind), random.Random(seed)
    chaos = Chaos(settings, start, rng)
    for fault in rng.sample(faults, len(faults)):
        if rng.random() < 0.6:
            chaos.await_steps(1)
        else:  # strike while the run is still starting or recovering
            wait_until(lambda: chaos.find("own worker"), what="the trainer's services")
        time.sleep(rng.random() / 2)
        chaos.inflict(*fault)
    chaos.await_steps(2)

    chaos.trainer.signal(signal.SIGTERM)
    chaos.trainer.wait()
    settings["trainer.steps"] = len(lines(settings, "metrics")) + 6
    chaos.start_trainer()
    chaos.trainer.wait()
    chaos.worker.wait()
    assert_accounted(settings, ROWS)
    assert {line["outcome"] for line in lines(settings, "ledger")} == {"trained"}
    if "run.audit" in kind:
        fresh = audit(Path(settings["run.dir"]))["fresh"]
        assert fresh["tokens"] and fresh["max_gap"] < 1e-4
    for alarm in ("Traceback", "wrong weights"):
        assert not [log.name for log in tmp_path.rglob("*.log") if alarm in log.read_text()]
    assert all((tmp_path / kind).exists() for kind in ("compute", "spin", "leak", "crash"))
    leaked = {int(path.name.removeprefix("child-")) for path in tmp_path.glob("child-*")}
    wait_until(
        lambda: (
            not [p for p in psutil.process_iter(["name"]) if p.pid in leaked and p.info["name"] == "sleep"]
        ),
        10,
    )
    print(f"\n{len(faults)} faults, {settings['trainer.steps']} steps")
