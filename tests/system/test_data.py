"""Everyday jobs with data, done with nothing but settings and commands."""

import signal
from collections import Counter

import pytest

from tests.support.data import write_rows
from tests.support.runs import ASYNC, as_arguments, lines, tiny_settings
from tests.support.servers import wait_until

SYSTEM = "End with #### and the number."
REWARDS = f"""
def instructed(prompts, **_):
    return [float(prompt[0] == {{"role": "system", "content": {SYSTEM!r}}}) for prompt in prompts]

def brevity(completions, **_):
    return [1 / (1 + len(completion[0]["content"])) for completion in completions]

BOTH = [instructed, brevity]
"""
TASKS = """
import time

def flat(completion, row, pay):
    time.sleep(0.05)
    return pay + len(completion) % 7 / 10
"""


def word_problems(count):
    return [
        {
            "question": f"Ida has {n} figs and buys 2. How many now?",
            "answer": f"{n} + 2 = {n + 2}\n#### {n + 2}",
        }
        for n in range(count)
    ]


@pytest.mark.slow
def test_a_system_prompt_and_two_weighted_rewards_give_a_curve_for_each(model, tmp_path, start):
    (tmp_path / "rewards.py").write_text(REWARDS)
    changes = {
        "data.train": write_rows(tmp_path / "problems.jsonl", word_problems(6)),
        "data.system_prompt": SYSTEM,
        "env.name": "rewards.py:BOTH",
        "env.reward_weights": [0.25, 2],
        "trainer.steps": 3,
    }
    settings = tiny_settings(model, tmp_path, changes)
    assert "may expect text" not in start("trainer.main", *as_arguments(settings)).wait()
    metrics = lines(settings, "metrics")
    assert [line["reward/instructed"] for line in metrics] == [1, 1, 1]
    for line in metrics:
        assert 0 < line["reward/brevity"] < 1
        assert line["reward_mean"] == pytest.approx(0.25 + 2 * line["reward/brevity"])


@pytest.mark.slow
def test_a_mix_of_two_tasks_with_a_hold_out_survives_a_kill(model, tmp_path, start):
    (tmp_path / "tasks.py").write_text(TASKS)
    write_rows(tmp_path / "figs.jsonl", word_problems(10))
    (tmp_path / "words.csv").write_text("prompt\n" + "".join(f"Say word {n}.\n" for n in range(5)))
    changes = {
        "env.name": "gsm8k",
        "data.weights": [3, 1],
        "data.eval_fraction": 0.2,
        "trainer.batch_size": 4,
        "trainer.steps": 16,
        "trainer.checkpoint_every": 2,
        f"{ASYNC}.max_staleness_steps": 1,
        "redis.lease_s": 2,
    }
    settings = tiny_settings(model, tmp_path, changes)
    sources = 'data.train=["figs.jsonl", {path="words.csv", task="tasks.py:flat", args={pay=10}}]'
    command = ("trainer.main", *as_arguments(settings), sources)
    first = start(*command)
    wait_until(lambda: len(lines(settings, "metrics")) >= 5 or not first.running)
    first.kill()
    first.wait(code=-signal.SIGKILL)
    assert len(lines(settings, "metrics")) < 16

    other_mix = start(*command, "data.weights=[1, 1]")
    assert "Cannot resume" in other_mix.wait(code=2) and "data.weights" in other_mix.output
    assert "resuming after step" in start(*command).wait()

    # 64 prompts at 3 to 1 are six epochs of the 8 figs that were not held out, and four of the 4 words.
    ledger = lines(settings, "ledger")
    assert len({(line["epoch"], line["prompt_id"]) for line in ledger}) == len(ledger) == 64
    trained = Counter(line["prompt_id"] for line in ledger if line["outcome"] == "trained")
    assert Counter((name.partition("/")[0], times) for name, times in trained.items()) == {
        ("figs", 6): 8,
        ("words", 4): 4,
    }
    assert [line["step"] for line in lines(settings, "metrics")] == list(range(1, 17))
    for line in lines(settings, "metrics"):
        tasks = {one["prompt_id"].partition("/")[0] for one in ledger if one["step"] == line["step"]}
        assert {name for name in line if name.startswith("task/")} == {f"task/{t}/reward_mean" for t in tasks}
        assert line.get("task/figs/reward_mean", 0) <= 1 and 10 <= line.get("task/words/reward_mean", 10) < 11
    evaluations = lines(settings, "eval")
    assert [(line["step"], line["prompts"]) for line in evaluations] == [(0, 3), (16, 3)]
