"""The real TensorBoard, Weights & Biases and Prometheus clients, with no network."""

import socket
import threading
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from buffer.errors import ConfigError
from tests.support.runs import as_arguments, assert_accounted, lines, run_here, tiny_settings
from tests.support.servers import free_port, wait_until
from tests.support.tasks import ROWS
from trainer.config.parse import build
from trainer.monitoring import trackers

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


def board(folder, tag):
    return [
        (event.step, event.value) for event in EventAccumulator(f"{folder}/tensorboard").Reload().Scalars(tag)
    ]


@pytest.mark.slow
def test_all_three_get_every_step(model, tmp_path, start):
    port = free_port()
    changes = {"track.tensorboard": True, "track.wandb": "project", "track.prometheus_port": port}
    settings = tiny_settings(model, tmp_path, changes | {"trainer.steps": 15, "env.args.api_key": "hunter2"})
    settings["env.name"] = "tests.support.tasks:Keyed"
    homes = {f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CACHE", "CONFIG", "DATA")}
    trainer, folder = (
        start("trainer.main", *as_arguments(settings), **OFFLINE, **homes),
        Path(settings["run.dir"]),
    )

    def scrape():
        assert trainer.running, trainer.output
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
            found = {sample.name: sample for family in families for sample in family.samples}
            return "saltstream_step" in found and found

    scraped = wait_until(scrape)
    assert "tracker" not in trainer.wait()
    rewards = [line["reward_mean"] for line in lines(settings, "metrics")]
    assert scraped["saltstream_reward_mean"].value in rewards and scraped["saltstream_step"].labels == {
        "run": "run"
    }
    assert board(folder, "reward_mean") == [(n, pytest.approx(r, abs=1e-6)) for n, r in enumerate(rewards, 1)]
    (journal,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert (
        sum(repr(reward).encode() in journal.read_bytes() for reward in rewards) >= 14
    )  # one may span two blocks
    assert not any(b"hunter2" in path.read_bytes() for path in folder.glob("wandb/**/*") if path.is_file())


def test_tensorboard_forgets_the_steps_that_a_resume_rolled_back(tmp_path):
    config = build({"model.name": "a/b", "run.dir": str(tmp_path), "track.tensorboard": True})
    for after_step, steps in ((0, [1, 2, 3, 4]), (2, [3])):
        tracking = trackers.Trackers(config, "id", after_step)
        for step in steps:
            tracking.add({"step": step, "x": after_step, "kl": None, "by_age": {"0": 0.5}})
        tracking.close()
    assert board(tmp_path, "x") == [(1, 0), (2, 0), (3, 2)] and board(tmp_path, "by_age/0")[0] == (1, 0.5)


async def test_trackers_that_fail_or_hang_do_not_stop_training(model, tmp_path, redis, monkeypatch, caplog):
    released = threading.Event()

    @contextmanager
    def hanging(*_):
        yield lambda *_: released.wait()

    monkeypatch.setattr(trackers, "_wandb", hanging)
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        changes = {
            "track.tensorboard": True,
            "track.wandb": "p",
            "track.prometheus_port": taken.getsockname()[1],
        }
        settings = tiny_settings(model, tmp_path, changes)
        (tmp_path / "run").mkdir()
        (tmp_path / "run" / "tensorboard").write_text("a file where a folder should be")
        await run_here(settings, redis)
    released.set()
    assert_accounted(settings, ROWS)
    for message in ("tensorboard has failed", "prometheus_client has failed", "wandb did not finish"):
        assert message in caplog.text


def test_a_tracker_that_is_not_installed_is_named_at_start(monkeypatch):
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match="pip install wandb"):
        trackers.check_installed(build({"model.name": "a/b", "track.wandb": "project"}))
