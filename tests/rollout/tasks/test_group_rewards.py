"""Reward functions that see their whole group, in processes and on threads."""

import os
import threading
import time

import anyio
import pytest

from buffer.errors import ConfigError
from rollout import Tools
from rollout.errors import EpisodeError
from rollout.tasks.registry import load_task
from tests.support.scripted import Dictated, play_group
from tests.support.templates import chat_for, tokenizer_for

CHAT = chat_for(tokenizer_for("qwen2_5"))
CALL = '<tool_call>\n{"name": "note", "arguments": {}}\n</tool_call>'
NOTES, THREAD = [], threading.local()


def rank(completions, prompts, answer, completion_ids, log_extra, **_):
    assert len(prompts) == len(answer) == len(completion_ids) == len(completions)
    log_extra("length", list(map(len, completions)))
    return [sorted(completions, key=len).index(text) for text in completions]


async def stamped_group(completions, log_metric, **_):
    log_metric("group_at", time.time())
    return [0.0] * len(completions)


def stamped(completion, row):
    return {"score": 10.0, "own_at": time.time()}


def first_only(completions, **_):
    return [len(completions[0])]


def unpacks(completions, **_):
    (text,) = completions
    return [len(text)]


def appends(prompts, completions, **_):
    for prompt, completion in zip(prompts, completions, strict=True):
        prompt += completion
    return [sum(len(message["content"]) for message in prompt[1:]) for prompt in prompts]


def too_few(completions, **_):
    return [1.0, 2.0]


def strict(completions, **_):
    assert len(completions) == 1, "cannot rank"
    return [0.0]


def crashes(completions, **_):
    os._exit(3)


def slow(completions, **_):
    time.sleep(0.4 * len(completions))
    return [1.0] * len(completions)


def note() -> str:
    NOTES.append(1)
    THREAD.noted = True
    return "noted"


def counts_notes(completions, **_):
    return [len(NOTES) + len(text) / 10 for text in completions]


def reads_its_thread(completions, **_):
    return [float(hasattr(THREAD, "noted")) for _ in completions]


ON_THREADS = Tools([note], reads_its_thread)
MIXED = [stamped, rank, stamped_group]
APPEND_TWICE = [appends, appends]
TOOLS = Tools([note], counts_notes)
NO_REWARDS, NOT_A_REWARD = Tools([note], []), Tools([note], None)


class Staggered(Dictated):
    async def generate(self, request):
        reply = await super().generate(request)
        await anyio.sleep(0.5 * (len(reply.tokens) > 3))
        return reply


async def play(folder, name, *replies, engine=Dictated, warn=print, max_turns=4, row=None, **env):
    """Three episodes, the shortest last reply first."""
    played = await play_group(
        folder,
        CHAT,
        engine(CHAT, [f"{reply}<|im_end|>" for reply in replies or ("bb", "ccc", "a")]),
        f"{__name__}:{name}",
        row or {"prompt": "Hello?", "answer": 1},
        {"processes": 0} | env,
        warn,
        n_samples_per_prompt=3,
        max_turns=max_turns,
    )
    return sorted(played.trajectories, key=lambda one: len(one.messages[-1]["content"]))


@pytest.mark.parametrize("processes", [0, 1])
async def test_a_judge_ranks_the_group_and_other_rewards_do_not_wait_for_it(tmp_path, processes):
    played = await play(tmp_path, "MIXED", engine=Staggered, processes=processes, reward_weights={"rank": 2})
    assert [one.reward for one in played] == [one.transitions[-1].reward for one in played] == [10, 12, 14]
    assert [(one.rewards["rank"], one.metrics["length"]) for one in played] == [(0, 1), (1, 2), (2, 3)]
    assert len({one.metrics["group_at"] for one in played}) == 1
    if not processes:  # a process takes longer to start than the slow reply does
        assert (
            played[0].metrics["own_at"] + 0.3 < played[2].metrics["own_at"] <= played[0].metrics["group_at"]
        )


async def test_it_can_be_turned_off(tmp_path):
    assert [one.reward for one in await play(tmp_path, "rank", group_rewards=False)] == [0, 0, 0]


@pytest.mark.parametrize("name", ["first_only", "unpacks"])
async def test_a_function_written_for_one_completion_fails_unless_it_is_given_one(tmp_path, name):
    with pytest.raises(EpisodeError):
        await play(tmp_path, name)
    assert [one.reward for one in await play(tmp_path, name, group_rewards=False)] == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "processes", "message"),
    [("too_few", 0, "a reward for each of the 3"), ("strict", 0, "cannot rank"), ("crashes", 1, "code 3")],
)
async def test_a_judge_that_fails_fails_the_group(tmp_path, name, processes, message):
    with pytest.raises(EpisodeError, match=message):
        await play(tmp_path, name, processes=processes)


async def test_a_judge_has_the_time_limit_of_each_completion(tmp_path):
    assert [one.reward for one in await play(tmp_path, "slow", timeout_s=1)] == [1, 1, 1]
    with pytest.raises(EpisodeError, match="timeout_s = 0.1 for each of 3"):
        await play(tmp_path, "slow", timeout_s=0.1)


async def test_the_judge_of_a_tool_task_runs_where_the_tools_ran(tmp_path):
    played = await play(tmp_path, "TOOLS", CALL, CALL, "a", "bb", "ccc", processes=1, group_rewards=True)
    assert [one.reward for one in played] == pytest.approx([2.1, 2.2, 2.3])


async def test_an_episode_that_a_limit_ended_is_judged_with_the_rest(tmp_path):
    played = await play(tmp_path, "TOOLS", CALL, "a", "bb", processes=1, max_turns=1, group_rewards=True)
    assert [(one.finish, one.scored) for one in played] == [("done", True)] * 2 + [("max_turns", True)]


async def test_a_function_that_changes_its_prompt_leaks_no_reply_into_another(tmp_path):
    row = {"prompt": [{"role": "user", "content": "Hello?"}]}
    played = await play(tmp_path, "APPEND_TWICE", row=row)
    assert [set(one.rewards.values()) for one in played] == [{1}, {2}, {3}]


@pytest.mark.parametrize("name", ["NO_REWARDS", "NOT_A_REWARD"])
def test_tools_without_a_reward_function_are_refused(name):
    with pytest.raises(ConfigError, match="reward function"):
        load_task(f"{__name__}:{name}", {}, ".")


async def test_unless_asked_the_reward_of_a_tool_task_stays_on_its_episodes_thread(tmp_path):
    played = await play(tmp_path, "ON_THREADS", CALL, "a", processes=1)
    assert sorted((one.turns, one.reward) for one in played) == [(1, 0), (1, 0), (2, 1)]
