"""A researcher trains, finds the worst episodes of a step and reads them, with settings and commands alone."""

import json
import re
from statistics import fmean

import pytest

from buffer.text import printable
from tests.support.runs import as_arguments, lines, tiny_settings
from tests.support.tasks import letters


@pytest.mark.slow
def test_the_worst_episodes_of_a_step_read_as_conversations(model, tmp_path, start):
    settings = tiny_settings(model, tmp_path, {"trainer.steps": 3, "env.processes": 0})
    folder = settings["run.dir"]
    start("trainer.main", *as_arguments(settings)).wait()

    kept = [json.loads(line) for line in start("trainer.episodes", folder, "--jsonl").wait().splitlines()]
    for metrics in lines(settings, "metrics"):
        step = [episode for episode in kept if episode["step"] == metrics["step"]]
        trained = [line["prompt_id"] for line in lines(settings, "ledger") if line["step"] == metrics["step"]]
        assert sorted(episode["prompt_id"] for episode in step) == sorted(trained * 4)
        assert fmean(episode["reward"] for episode in step) == pytest.approx(metrics["reward_mean"])

    worst = sorted((e for e in kept if e["step"] == 2), key=lambda episode: episode["reward"])[:3]
    shown = start("trainer.episodes", folder, "--step", "2", "--worst", "3").wait().split("== Step 2, ")[1:]
    assert len(shown) == 3 and worst[0]["reward"] < worst[2]["reward"]
    for text, episode in zip(shown, worst, strict=True):
        assert f"\nReward {episode['reward']:g}" in text
        assert re.findall(r"(?m)^ +(\w+) \| ", text) == ["system", "user", "assistant", "user", "assistant"]
        assert f"user | Question {episode['prompt_id']}?" in text and "user | And then?" in text
        replies = [message["content"] for message in episode["messages"] if message["role"] == "assistant"]
        assert [letters(reply, None) for reply in replies] == pytest.approx(episode["turn_rewards"])
        assert all(f"| {printable(line)}\n" in text for reply in replies for line in reply.split("\n"))

    assert "The run finished at step 3" in start("buffer.status", folder).wait()
