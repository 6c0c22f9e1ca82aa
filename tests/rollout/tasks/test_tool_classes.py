"""Tools with state: classes in the form of TRL's `environment_factory`, and what rewards and people see of them."""

import sqlite3
from functools import partial

import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st

from buffer.errors import ConfigError
from buffer.messages import Prompt, episodes_of, in_run
from rollout import Step, Tools
from rollout.chat.observations import cut_to
from rollout.tasks.registry import load_task
from tests.support.scripted import calling, play_each, results
from tests.support.servers import free_port
from tests.support.templates import chat_for, tokenizer_for
from trainer.episode_view import episode_lines, turns_of

CHAT = chat_for(tokenizer_for("qwen2_5"))
ROW = {"prompt": "Count.", "goal": 3}
closed = []


class Counter:
    def __init__(self, start=0):
        self.db, self.count = (
            sqlite3.connect(":memory:"),
            start,
        )  # which works only on the thread that made it

    def reset(self, **row):
        self.goal = row["goal"]
        return f" To {self.goal}."

    def add(self, n: int) -> int:
        """Add to the count."""
        self.count = self.db.execute("select ? + ?", (self.count, n)).fetchone()[0]
        return self.count

    async def fail(self, how: str):
        raise {"model": RuntimeError("Game over"), "server": ConnectionRefusedError("The database is down")}[
            how
        ]

    def flood(self, lines: int):
        return "".join(f"line {n}\n" for n in range(lines))

    def get_reward(self):
        return {
            "score": self.count == self.goal,
            "state": f"at {self.db.execute('select ?', (self.count,)).fetchone()[0]}",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        closed.append(self.count)


class Awaited(Counter):
    async def get_reward(self):
        return self.count


def as_in_trl(prompts, completions, environments, **_):
    assert prompts == [[{"role": "user", "content": "Count. To 3."}]] * len(environments)
    return [10 * one.count + len(messages) for one, messages in zip(environments, completions, strict=True)]


def calls_made(completion, transcript, environment):
    assert [message["role"] for message in transcript] == ["user", "assistant", "tool", "assistant"]
    return transcript[1]["tool_calls"][0]["function"]["arguments"]["n"] + environment.count


def first_message(completion, transcript):
    return len(transcript[0]["content"]) + len(transcript) / 10


SCORED = Tools([partial(Counter, start=1)], [as_in_trl, calls_made])


async def play(folder, name, *scripts, env=None, **generator):
    return await play_each(folder, CHAT, f"{__name__}:{name}", scripts, ROW, env, **generator)


@pytest.mark.parametrize("processes", [0, None])
async def test_each_episode_has_its_own_instance_whose_public_methods_are_the_tools(tmp_path, processes):
    scripts = [calling("add", n=1), calling("add", n=2), "Done"], [calling("add", n=2), "Done"], ["Done"]
    group = await play(tmp_path, "Counter", *scripts, env={"processes": processes})
    assert [(results(one), one.rewards, one.notes) for one in group.trajectories] == [
        (["1", "3"], {"Counter": 1}, {"state": "at 3"}),
        (["2"], {"Counter": 0}, {"state": "at 2"}),
        ([], {"Counter": 0}, {"state": "at 0"}),
    ]
    context = CHAT.decode(group.sequences[0].tokens.tolist())
    assert "Count. To 3.<|im_end|>" in context and "self" not in context
    schemas = load_task(f"{__name__}:Counter", {}, ".").tools
    assert [schema["function"]["name"] for schema in schemas] == ["add", "fail", "flood"]


async def test_env_args_reach_the_constructor_and_get_reward_scores_an_episode_that_ran_out_of_turns(
    tmp_path,
):
    closed.clear()
    group = await play(tmp_path, "Awaited", [calling("add", n=1)], env={"args": {"start": 5}}, max_turns=2)
    [one] = group.trajectories
    assert (one.finish, one.scored, one.reward, closed) == ("max_turns", True, 7, [7])


@pytest.mark.parametrize("together", [False, True])
async def test_rewards_see_the_instance_and_the_transcript(tmp_path, together):
    env = {"reward_weights": [1, 100], "group_rewards": together, "processes": None}
    group = await play(tmp_path, "SCORED", *([calling("add", n=n), "Done"] for n in (2, 3)), env=env)
    assert [one.rewards for one in group.trajectories] == [
        {"as_in_trl": 33, "calls_made": 5, "Counter": 1},
        {"as_in_trl": 43, "calls_made": 7, "Counter": 0},
    ]
    assert group.trajectories[0].reward == 33 + 500 + 1


async def test_a_reward_in_another_process_gets_the_transcript_too(tmp_path):
    assert (await play(tmp_path, "first_message", ["Hi"], env={"processes": None})).trajectories[
        0
    ].reward == 6.2


async def test_the_model_is_shown_a_methods_error_as_in_trl_but_never_a_lost_connection(tmp_path):
    group = await play(
        tmp_path, "Counter", *([calling("fail", how=how), "Done"] for how in ("model", "server"))
    )
    assert results(group.trajectories[0]) == ["Error: Game over"]
    assert "The database is down" in group.unscored[0].error


class Floods:
    def __init__(self, row): ...

    def step(self, action):
        return Step(
            [{"role": "user", "content": "start " + "x" * 2**21 + " end"}], notes={"log": action, "n": 1}
        )


class Backend:
    def fetch(self, port: int):
        return requests.get(f"http://127.0.0.1:{port}", proxies={"http": ""}).text

    def get_reward(self):
        return 0


async def test_a_backend_that_is_down_is_not_scored_as_the_models_mistake(tmp_path):
    group = await play(tmp_path, "Backend", [calling("fetch", port=free_port()), "Done"])
    assert not group.trajectories and "ConnectionError" in group.unscored[0].error


async def test_long_results_and_observations_are_cut_with_a_mark_that_the_model_sees(tmp_path):
    env = {"max_observation_tokens": 80}
    [one] = (await play(tmp_path, "Counter", [calling("flood", lines=10**6), "Done"], env=env)).trajectories
    [shown] = results(one)
    assert shown.startswith("line 0\n") and shown.endswith("line 999999\n") and "characters cut" in shown
    assert shown in CHAT.decode(one.sequences[0].tokens.tolist()) and len(CHAT.encode(shown)) <= 80
    [one] = (await play(tmp_path, "Floods", "ab", env=env, max_turns=2)).trajectories
    assert one.messages[2]["content"].endswith("xx end") and len(one.messages[2]["content"]) <= 80
    assert one.notes == {"log": "a\nb", "n": "1\n1"}


@given(st.text(max_size=400), st.integers(64, 300))
def test_a_cut_text_fits_and_accounts_for_every_character(text, most):
    cut = cut_to(text, most, CHAT)
    assert len(CHAT.encode(cut)) <= most
    if len(CHAT.encode(text)) <= most:
        assert cut == text
    else:
        head, _, rest = cut.partition("\n[... ")
        count, _, tail = rest.partition(" characters cut ...]\n")
        assert (
            text.startswith(head) and text.endswith(tail) and len(head) + int(count) + len(tail) == len(text)
        )


async def test_an_episode_shows_its_row_and_which_limit_it_hit_and_with_what(tmp_path):
    scripts = [calling("flood", lines=500)], [calling("add", n=1)], ["long " * 50]
    group = await play(tmp_path, "Counter", *scripts, context=2500, max_turns=2, max_new_tokens=100)
    episodes = in_run(episodes_of(group), 1, Prompt(0, "0", 0, '{"prompt": "Count.", "goal": 3}'))
    for show in (episode_lines, lambda episode: (f"[{turn.role}] {turn.text}" for turn in turns_of(episode))):
        flooded, slow, wordy = ("\n".join(show(episode)) for episode in episodes)
        assert "goal] 3" in flooded and "state] at 0" in flooded
        assert "line 499" in flooded.partition("max_context_tokens is 2,500. The model never saw this:")[2]
        assert "No more replies: generator.max_turns is 2" in slow
        assert "cut off after 100 tokens, by generator.max_new_tokens" in wordy
    assert "line 499" not in str(episodes[0].messages)


def misnamed(row, endpoint): ...


def ambiguous(transcript, answer): ...


class Unscored:
    def look(self): ...


ambiguous_with_tools = Tools([Unscored], ambiguous)


class Empty:
    def get_reward(self): ...


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("misnamed", {}, r"neither a completion nor a base_url.*an agent\(row, base_url\)"),
        ("ambiguous", {}, "its first parameter would get the reply"),
        ("ambiguous_with_tools", {}, "Put a parameter `completion` before it"),
        ("Unscored", {}, "neither step nor get_reward"),
        ("Empty", {}, "at least one function or public method"),
        ("Counter", {"begin": 1}, "Cannot call"),
    ],
)
def test_a_task_in_no_known_form_is_refused(name, args, message):
    with pytest.raises(ConfigError, match=message):
        load_task(f"{__name__}:{name}", args, ".")
