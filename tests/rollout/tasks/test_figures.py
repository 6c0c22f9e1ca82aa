"""What an episode records for people: messages, named rewards, metrics and the reward of each turn."""

from functools import partial

import numpy as np
import openai
import pytest
from skyrl_gym.envs.base_text_env import BaseTextEnv

from buffer.errors import ConfigError
from buffer.messages import array_decoder, encode_arrays
from rollout import Step, Tools
from rollout.errors import EpisodeError
from rollout.settings import EnvSettings
from rollout.tasks.registry import Tasks
from tests.support.scripted import Dictated, play_one
from tests.support.templates import chat_for, tokenizer_for

CHAT = chat_for(tokenizer_for("qwen2_5"))
HELLO = {"role": "user", "content": "Hello?"}


def constant(completion, row, value=1.0):
    return value


def logs(completions, log_metric, log_extra, **_):
    log_metric("tries", 1)
    log_metric("tries", np.float32(4))
    log_extra("length", [len(text) for text in completions])
    return [2.0] * len(completions)


def abstains(completions, **_):
    return [None] * len(completions)


def compute_score(data_source, solution_str, ground_truth, extra_info):
    return {"score": 3.0, "acc": np.True_, "pred": "forty-two", "ratio": float("nan")}


def no_score(completion, row):
    return {"reward": 1.0}


def echo(text: str) -> str:
    return text


SEVERAL = [constant, logs, abstains, compute_score, partial(constant, value=10.0)]
TOOLS = Tools([echo], [constant, compute_score])


class Turns:
    def __init__(self, row, figures=None):
        self.turn, self.figures = 0, figures

    def step(self, action):
        self.turn += 1
        seen = [
            {"role": "user", "content": f"Turn {self.turn}", "odd": {(1, 2): 3, "big": 2**70, "set": {1}}}
        ]
        metrics = {"turn": self.turn} | ({"last": True} if self.turn == 3 else {})
        return Step(seen, self.turn / 10, self.turn == 3, self.figures or metrics, {"tenths": self.turn / 10})


class Counted(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()

    def step(self, action):
        return {"observations": [], "reward": 1.0, "done": True, "metadata": {}}

    def get_metrics(self):
        return {"steps": 7}


async def agent(row, base_url):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as client:
        first = await client.chat.completions.create(model="policy", messages=[HELLO])
        messages = [HELLO, first.choices[0].message, {"role": "user", "content": "More?"}]
        await client.chat.completions.create(model="policy", messages=messages)
    return {"score": 0.5, "calls": 2}


async def play(folder, name, *replies, warn=print, **env):
    engine = Dictated(CHAT, [f"{reply}<|im_end|>" for reply in replies])
    return await play_one(folder, CHAT, engine, f"{__name__}:{name}", None, {"processes": 0} | env, warn)


def said(trajectory):
    return [(message["role"], message["content"]) for message in trajectory.messages]


@pytest.mark.parametrize(
    ("weights", "total", "processes"),
    [(None, 16, 0), ([0.5, -1, 9, 0, 2], 18.5, 1), ({"constant_2": 0.1, "logs": 3}, 11, 0)],
)
async def test_each_function_is_logged_unweighted_with_its_metrics(tmp_path, weights, total, processes):
    warnings = []
    played = await play(
        tmp_path, "SEVERAL", "abc", warn=warnings.append, reward_weights=weights, processes=processes
    )
    assert played.reward == total and [turn.reward for turn in played.transitions] == [total]
    assert played.rewards == {"constant": 1, "logs": 2, "compute_score": 3, "constant_2": 10}
    assert played.metrics == {"tries": 2.5, "length": 3, "acc": 1}
    assert [warning.split("'")[1] for warning in warnings] == ["ratio"]
    assert played.notes == {"pred": "forty-two"}
    assert said(played) == [("user", "Hello?"), ("assistant", "abc")]


async def test_the_rewards_of_a_tool_task_are_weighted_too(tmp_path):
    call = '<tool_call>\n{"name": "echo", "arguments": {"text": "hi"}}\n</tool_call>'
    played = await play(tmp_path, "TOOLS", call, "Done", reward_weights=[2, 0.5])
    assert [turn.reward for turn in played.transitions] == [0, 3.5]
    assert said(played)[1:] == [("assistant", call), ("tool", "hi"), ("assistant", "Done")]


async def test_each_turn_keeps_its_reward_and_its_tokens(tmp_path):
    played = await play(tmp_path, "Turns", "a", "bb", "ccc")
    tokens = played.sequences[0].tokens
    assert [(CHAT.reply_text(tokens[t.start : t.end].tolist()), t.reward) for t in played.transitions] == [
        ("a", 0.1),
        ("bb", 0.2),
        ("ccc", 0.3),
    ]
    assert played.metrics == {"turn": 2, "last": 1} and played.rewards == {"tenths": pytest.approx(0.6)}
    assert [content for _, content in said(played)] == ["Hello?", "a", "Turn 1", "bb", "Turn 2", "ccc"]
    assert array_decoder(type(played))(encode_arrays(played)).messages == played.messages


async def test_an_agent_and_a_skyrl_environment_give_metrics(tmp_path):
    played = await play(tmp_path, "agent", "a", "b")
    assert [content for _, content in said(played)] == ["Hello?", "a", "More?", "b"]
    assert played.metrics == {"calls": 2} and [turn.reward for turn in played.transitions] == [0, 0.5]
    assert (await play(tmp_path, "Counted", "a")).metrics == {"steps": 7}


async def test_figures_of_the_wrong_form_are_named(tmp_path):
    with pytest.raises(EpisodeError, match='a dict with one as "score"'):
        await play(tmp_path, "no_score", "a")
    with pytest.raises(EpisodeError, match=r"Step\.metrics must be a dict"):
        await play(tmp_path, "Turns", "a", args={"figures": [1]})
    played = await play(tmp_path, "Turns", "a", args={"figures": {"red\x1b[31m\nname": 1}})
    assert played.metrics == {"red\\x1b[31m\\nname": 1}


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("SEVERAL", [1, 2], r"has 2 weights, .* has 5 reward functions \(constant, logs,"),
        ("SEVERAL", {"log": 2}, "names 'log', which is no reward function. Use: constant, logs"),
        ("Turns", [1], "the task has none"),
    ],
)
def test_weights_that_fit_no_function_are_refused(name, weights, message):
    with pytest.raises(ConfigError, match=message):
        Tasks(EnvSettings(name=f"{__name__}:{name}", reward_weights=weights), ".")


async def test_a_metric_too_large_to_add_up_is_left_out(tmp_path):
    played = await play(tmp_path, "Turns", "a", "b", "c", args={"figures": {"cost": 1e308, "size": -1e30}})
    assert played.metrics == {"size": pytest.approx(-1e30)}
