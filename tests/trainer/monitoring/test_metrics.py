"""The figures that say why a run learns, and the warning when it does not."""

import json
import logging
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from buffer.messages import Batch, Group, Position, Span, TokenSequence, Trajectory, unpack_groups
from tests.support.runs import lines, run_here, tiny_settings
from tests.support.servers import free_port
from tests.support.tasks import letters
from trainer.config.parse import build
from trainer.monitoring import trackers
from trainer.monitoring.stall import StallWatch


def is_long(completions, log_metric, **_):
    log_metric("answered", 1)
    return [float(len(completion) > 12) for completion in completions]


def nothing(completion, row):
    return 0.0


REWARDS = [letters, is_long]


def settings_for(model, folder, task, changes):
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": f"Question {n}?"}) + "\n" for n in range(6)))
    given = {"env.name": f"{__name__}:{task}", "data.train": str(rows)}
    return tiny_settings(model, folder, given | changes)


async def test_a_steps_figures_are_those_of_its_groups(model, tmp_path, redis, caplog):
    changes = {"env.reward_weights": [2, 0.5], "run.audit": True, "trainer.warmup_steps": 4}
    settings = settings_for(model, tmp_path, "REWARDS", changes | {"trainer.steps": 3})
    await run_here(settings, redis)
    for step, line in enumerate(lines(settings, "metrics"), 1):
        groups = unpack_groups(Path(settings["run.dir"], "audit", f"step-{step:06d}.msgpack").read_bytes())
        logprobs = [value for group in groups for s in group.sequences for value in s.logprobs]
        assert line["entropy"] == pytest.approx(-np.mean(logprobs), rel=1e-5)
        assert line["reply_tokens_mean"] == len(logprobs) / 8
        assert line["lr"] == pytest.approx(3e-3 * step / 4)
        assert line["reward_mean"] == pytest.approx(2 * line["reward/letters"] + line["reward/is_long"] / 2)
        assert line[f"task/{__name__}:REWARDS/reward_mean"] == pytest.approx(line["reward_mean"])
        assert line["metric/answered"] == 1 and line["zero_variance_fraction"] == 0
    assert "no gradient" not in caplog.text


async def test_a_run_that_learns_nothing_says_so(model, tmp_path, redis, caplog):
    settings = settings_for(model, tmp_path, "nothing", {"trainer.steps": 2})
    await run_here(settings, redis)
    assert "2 steps in a row gave no gradient" in caplog.text and "got the reward 0" in caplog.text
    assert [line["zero_variance_fraction"] for line in lines(settings, "metrics")] == [1, 1]


def batch_of(*replies):
    sequences = [TokenSequence(np.array([1, r], np.int32), np.zeros(1), [Span(1, 2, 0)]) for r in replies]
    trajectories = [Trajectory(sequences=[sequence], reward=1) for sequence in sequences]
    names = {"ticket": 0, "prompt_id": "0", "epoch": 0, "lineage": "a", "salt": None, "worker": "w"}
    return Batch([Group(start_version=0, trajectories=trajectories, **names)], [], Position(7))


FLAT = {
    "grad_norm": 0,
    "clip_fraction": None,
    "zero_variance_fraction": 1,
    "truncated_fraction": 0,
    "reward_std": 0,
    "unscored_fraction": 0,
    "unfinished_fraction": 0,
}


@pytest.mark.parametrize(
    ("settings", "figures", "replies", "cause"),
    [
        ({}, {}, (2, 3), "Every episode got the reward 1. The task may be too hard or too easy"),
        (
            {},
            {"reward_std": 0.5},
            (2, 2),
            "of a group got the same reward, because a group's replies are all",
        ),
        ({}, {"unscored_fraction": 0.5}, (2, 3), "50% have no score"),
        ({}, {"unfinished_fraction": 1}, (2, 3), "a limit ended 100%"),
        ({}, {"truncated_fraction": 0.9}, (2, 3), "90% were cut off"),
        ({"trainer.kl_coef": 0.1}, {"grad_norm": 0.2}, (2, 3), "too hard or too easy"),
        ({}, {"zero_variance_fraction": 0}, (2, 3), "trainer.advantage"),
        ({"trainer.advantage": "none"}, {}, (2, 3), "set teacher.name"),
        ({"trainer.loss": "token_mask"}, {"clip_fraction": 1}, (2, 3), "masked every token"),
        (
            {"trainer.mask_truncated": True},
            {"zero_variance_fraction": 0, "truncated_fraction": 1},
            (2, 3),
            "trainer.mask_truncated leaves out the 100%",
        ),
    ],
)
def test_the_warning_comes_after_three_steps_in_a_row_and_names_the_cause(
    caplog, settings, figures, replies, cause
):
    watch = StallWatch(build({"model.name": "a/b"} | settings))
    stalled, learning = FLAT | figures, FLAT | {"grad_norm": 1, "zero_variance_fraction": 0.5}
    with caplog.at_level(logging.WARNING):
        for metrics in (stalled, stalled, learning, stalled, stalled):
            watch.add_step(batch_of(*replies), metrics)
        assert not caplog.records
        for _ in range(5):
            watch.add_step(batch_of(*replies), stalled)
    (warning,) = caplog.messages
    assert "no gradient" in warning and cause in warning


def test_prometheus_takes_any_name_that_a_user_gives():
    port = free_port()
    config = build({"model.name": "a/b", "track.prometheus_port": port})
    values = {"reward_mean": 1, "reward/mean": 2, "metric/a-b": 3, "metric/a_b": 4, 'metric/é"/x': 5}
    values |= {"task/a/b.py:c/reward_mean": 6, "eval/reward/mean": 7, "metric/reward_x/reward_y": 8}
    values |= {"eval/stderr/reward/é": 9}
    with trackers._prometheus(config, "id", 0) as write:
        write(1, values)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
            families = list(text_string_to_metric_families(reply.read().decode()))
    found = {
        (s.name.removeprefix("saltstream_"), s.labels.get("name")): s.value
        for f in families
        for s in f.samples
    }
    assert found == {
        ("step", None): 1,
        ("reward_mean", None): 1,
        ("reward", "mean"): 2,
        ("metric", "a-b"): 3,
        ("metric", "a_b"): 4,
        ("metric", 'é"/x'): 5,
        ("task_reward_mean", "a/b.py:c"): 6,
        ("eval_reward", "mean"): 7,
        ("metric", "reward_x/reward_y"): 8,
        ("eval_stderr_reward", "é"): 9,
    }
