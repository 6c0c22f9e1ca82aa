"""What becomes of an episode that fails, that a limit ends, or on which the task abstains."""

import asyncio
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from buffer.client.evaluation import Score
from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import Lease, Prompt, episodes_of, in_run
from rollout import Step, Tools
from rollout.errors import EpisodeError
from rollout.settings import EnvSettings
from rollout.tasks.registry import Tasks
from tests.support.rig import worker_spec
from tests.support.scripted import Dictated, local_maker, play_group, play_one
from tests.support.templates import chat_for, tokenizer_for
from tests.trainer.learner.test_learner import samples_of
from trainer import evaluation
from trainer.data.dataset import Dataset
from trainer.data.source import Entry, SourceRows
from trainer.evaluation import STDERR, summary
from trainer.monitoring.metrics import named_metrics
from trainer.settings import TrainerSettings

CHAT = chat_for(tokenizer_for("qwen2_5"))
STALL = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
CALLS = Counter()


def wait() -> str:
    return "waited"


def as_told(completion, row):
    """The reply is its own score."""
    CALLS[completion] += 1
    if completion == "flaky" and CALLS[completion] > 1:
        return 1
    return None if completion == "none" else {"score": float(completion), "right": float(completion) >= 1}


def half(completions, **_):
    return [0.5] * len(completions)


async def agent(row, base_url):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="none") as client:
        while True:
            said = await client.chat.completions.create(
                model="m", messages=[{"role": "user", "content": "?"}]
            )
            if (text := said.choices[0].message.content) != "again":
                return float(text)


class Wanders:
    def __init__(self, row):
        pass

    def step(self, action):
        return Step([{"role": "user", "content": "On."}], 0.25)


TOLD, MIXED, SEVERAL = Tools([wait], as_told), Tools([wait], [as_told, half]), [as_told, half]


async def play(folder, name, replies, *, ticket=0, max_turns=1, **env):
    engine = Dictated(CHAT, [f"{reply}<|im_end|>" for reply in replies])
    options = {"n_samples_per_prompt": len(replies), "max_turns": max_turns, "max_new_tokens": 99}
    group = await play_group(
        folder, CHAT, engine, f"{__name__}:{name}", None, {"processes": 0} | env, ticket=ticket, **options
    )
    assert max_turns > 1 or len(engine.requests) == len(replies)  # no reply was drawn again
    return group


@pytest.mark.parametrize(
    ("name", "replies", "env", "reward"),
    [
        ("TOLD", ["-1", "1", STALL], {}, -1),
        ("TOLD", ["2", "1", STALL], {"processes": 1}, 0),
        ("TOLD", ["-1", "1", STALL], {"unfinished_reward": -3}, -3),
        ("MIXED", ["-2", "1", STALL], {}, -1.5),
        ("Wanders", ["a", "b"], {"unfinished_reward": -3}, 0.25),
    ],
)
async def test_what_an_episode_gets_when_a_limit_ends_it(tmp_path, name, replies, env, reward):
    group = await play(tmp_path, name, replies, **env)
    stalled = [one for one in group.trajectories if one.finish == "max_turns"]
    assert {(one.reward, one.transitions[-1].reward) for one in stalled} == {(reward, reward)}


async def test_an_agent_that_raises_at_its_limit_does_not_beat_a_wrong_answer(tmp_path):
    group = await play(tmp_path, "agent", ["-1", "again"])
    assert sorted((one.finish, one.reward) for one in group.trajectories) == [("done", -1), ("max_turns", -1)]


async def test_unfinished_episodes_are_counted_and_flatter_no_mean(tmp_path):
    found = named_metrics(episodes_of(await play(tmp_path, "TOLD", ["1", "-1", STALL, STALL])))
    assert (found["reward_mean"], found["reward/as_told"], found["metric/right"]) == (-0.5, -0.5, 0.25)
    assert (found["unfinished_fraction"], found["unscored_fraction"]) == (0.5, 0)


@pytest.mark.parametrize(("bad", "processes"), [("none", 0), ("raises", 1), ("-1e308", 0), ("nan", 0)])
async def test_an_episode_with_no_score_costs_only_itself(tmp_path, processes, bad):
    group = await play(tmp_path, "as_told", ["1", bad, "3"], processes=processes)
    samples = samples_of([group], advantage="centred")
    assert sorted(sample.advantages[sample.sequence.spans[0].start] for sample in samples) == [-1, 1]
    *_, lost = episodes_of(group)
    assert lost.reward is None and lost.messages[-1]["content"] == bad and bool(lost.error) == (bad != "none")


async def test_only_the_scoring_is_tried_again(tmp_path):
    CALLS.clear()
    group = await play(tmp_path, "as_told", ["flaky", "raises", "0"], ticket=-1)
    assert sorted(one.reward for one in group.trajectories) == [0, 1]
    assert CALLS == {"flaky": 2, "raises": 3, "0": 1}


def evaluated(groups, pass_on=None):
    return summary([Score(-1, episodes=episodes_of(group)) for group in groups], 1.0, pass_on)


async def test_a_sample_that_still_fails_has_not_passed(tmp_path):
    groups = [await play(tmp_path, "as_told", [reply], ticket=-1) for reply in ("1", "raises")]
    found = evaluated(groups)
    assert (found["pass@1"], found["reward_mean"], found["unscored_fraction"]) == (0.5, 0.5, 0.5)
    assert (found["prompts"], found["failed_prompts"]) == (2, 1)


async def test_pass_at_k_counts_a_prompt_that_no_worker_could_play(tmp_path):
    groups = [await play(tmp_path, "as_told", replies) for replies in (["1", "0", "0", "0"], ["0.5"] * 4)]
    scores = [Score(-1, [], 3, 3, episodes=episodes_of(group)) for group in groups] + [
        Score(-3, error="oops")
    ]

    async def evaluate(_):
        return scores

    dataset = Dataset([SourceRows("rows", [Entry(str(n), "", "", b"{}") for n in range(3)])])
    found, episodes = await evaluation.evaluate(
        SimpleNamespace(evaluate=evaluate), dataset, 3, TrainerSettings()
    )
    figures = [found[name] for name in ("reward_mean", "pass@1", "pass@2", "pass@4")]
    assert figures == pytest.approx([1 / 4, 1 / 12, 1 / 6, 1 / 3])
    assert (found["prompts"], found["failed_prompts"], found["versions"], len(episodes)) == (3, 1, [3], 12)


async def test_each_of_several_rewards_has_its_own_pass_at_k(tmp_path):
    groups = [await play(tmp_path, "SEVERAL", ["1", "0.5"], ticket=-1)]
    passes = {key: value for key, value in evaluated(groups).items() if key.startswith("pass@1")}
    assert passes == {"pass@1/as_told": 0.5, "pass@1/half": 0}
    assert evaluated(groups, "as_told")["pass@1"] == 0.5


async def test_a_source_that_fails_whole_stays_in_every_figure(tmp_path):
    groups = [await play(tmp_path, "SEVERAL", [reply], ticket=-1) for reply in ("1", "raises")]
    scores = [
        Score(-1, episodes=in_run(episodes_of(group), 0, Prompt(-1, "", 0, "{}", task)))
        for group, task in zip(groups, "ab", strict=True)
    ]
    found = summary(scores, 1.0)
    assert found["pass@1/as_told"] == found["reward/as_told"] == 0.5 and "pass@1" not in found


async def test_a_reward_that_we_gave_never_passes(tmp_path):
    group = await play(tmp_path, "TOLD", ["-1", STALL], ticket=-1, unfinished_reward=1)
    assert (evaluated([group])["pass@1"], evaluated([group])["reward_mean"]) == (0, 0)


async def test_an_episode_that_stalls_does_not_hide_a_reward_that_always_fails(tmp_path):
    with pytest.raises(EpisodeError, match="could not convert"):
        await play(tmp_path, "TOLD", ["raises", STALL])


async def test_an_evaluation_that_an_outage_wiped_out_goes_on_from_the_same_replies(tmp_path):
    engine, spec = Dictated(CHAT, ["1<|im_end|>"]), worker_spec(tmp_path, {"name": f"{__name__}:Flickers"})
    maker, row = local_maker(spec, CHAT, engine), '{"prompt": "?"}'
    CALLS.clear()
    for ticket in (-1, -2):
        group = await maker.make(Lease("id", Prompt(ticket, "0", 0, row), "a", 0, 0), "w", "float32")
    assert len(group.trajectories) == 2 and len(engine.requests) == 4 and CALLS["step"] > 8


class Flickers(Wanders):
    def step(self, action):
        CALLS["step"] += 1
        assert not 2 < CALLS["step"] < 8
        return Step(reward=1.0, done=True)


OUTCOMES = st.sampled_from(["-2", "-1", "0", "0.5", "1", "3", STALL, "none", "raises"])


@settings(max_examples=50)
@given(
    st.lists(st.lists(OUTCOMES, min_size=3, max_size=3), min_size=1, max_size=2),
    st.sampled_from(["TOLD", "MIXED"]),
    st.data(),
)
def test_no_limit_failure_or_abstention_comes_out_ahead(replies, name, data):
    def played(replies):
        with tempfile.TemporaryDirectory() as folder:
            return [asyncio.run(play(Path(folder), name, own, ticket=-1, retries=0)) for own in replies]

    # No stand-in can be below a score that nobody saw, so one prompt always shows the task's lowest.
    replies = [*replies, ["-2", "1", "1"]]
    groups = played(replies)
    for group in (group for group in groups if group.trajectories):
        for credit in ("episode", "turn"):
            samples = samples_of([group], credit=credit, kl_coef=1)
            assert [id(sample.sequence) for sample in samples] == list(map(id, group.sequences))
            pairs = [
                (one.scored, sample.advantages[sample.sequence.spans[0].start])
                for one, sample in zip(group.trajectories, samples, strict=True)
            ]
            assert all(ours <= given for scored, ours in pairs if not scored for real, given in pairs if real)

    prompt, sample = data.draw(st.integers(0, len(replies) - 2)), data.draw(st.integers(0, 2))
    replies[prompt][sample] = "raises"
    before, after = evaluated(groups), evaluated(played(replies))
    for key in before.keys() & after.keys():
        if STDERR + key in before and not key.endswith("_fraction"):
            assert after[key] <= before[key] + 1e-9, key


def by_name(completion, answer, level=5, **_):
    return float(completion == answer) + level


def reordered(prompt, completion, row):
    return len(prompt) + 10 * len(completion) + 100 * len(row)


def any_column(text, **columns):
    return float(text == columns["answer"])


def declared(answer, example: dict):
    return float(answer == example["answer"])


def by_position(text, answer, /):
    return float(text == answer)


def optional(completion, tests: dict | None = None):
    return float(tests is None)


BOUND = partial(by_name, answer="8")


def misspelt(completion, solution):
    return 0.0


@pytest.mark.parametrize(
    ("name", "reply", "reward"),
    [
        ("by_name", "7", 6),
        ("reordered", "7", 213),
        ("any_column", "7", 1),
        ("declared", "8", 0),
        ("declared", "7", 1),
        ("by_position", "7", 1),
        ("optional", "7", 1),
        ("BOUND", "8", 6),
    ],
)
async def test_a_parameter_that_is_named_for_a_column_gets_that_column(tmp_path, name, reply, reward):
    engine, row = Dictated(CHAT, [f"{reply}<|im_end|>"]), {"prompt": "8-1", "answer": "7"}
    assert (
        await play_one(tmp_path, CHAT, engine, f"{__name__}:{name}", row, {"processes": 0})
    ).reward == reward


def test_a_parameter_that_is_named_for_nothing_is_refused():
    with pytest.raises(EpisodeError, match="'solution'.* columns: prompt, answer"):
        Tasks(EnvSettings(name=f"{__name__}:misspelt"), ".").only.check_row({"prompt": "?", "answer": "7"})


def test_weights_by_position_are_refused_for_tasks_with_different_functions():
    routes = {"a": f"{__name__}:as_told", "b": f"{__name__}:half"}
    with pytest.raises(ConfigError, match="table by name, from: as_told, half"):
        Tasks(EnvSettings(routes=routes, reward_weights=[2]), ".")


@pytest.mark.parametrize(
    ("template", "reply", "answer", "reward"),
    [
        ("qwen2_5", "<think>\\boxed{18}? no.</think>It is 20<|im_end|>", 18, 0),
        ("qwen3", "<think>\\boxed{18}? no.</think>It is 20<|im_end|>", 20, 1),
        ("qwen3", "<think>So 18", 18, 0),
        ("qwen3_5_think", "So 18", 18, 0),
    ],
)
async def test_gsm8k_scores_the_answer_and_never_the_reasoning(tmp_path, template, reply, answer, reward):
    chat, row = chat_for(tokenizer_for(template)), {"prompt": "?", "answer": answer, "env_class": "gsm8k"}
    name, env = None, {"processes": int(answer == 20)}
    played = await play_one(tmp_path, chat, Dictated(chat, [reply]), name, row, env, max_new_tokens=99)
    assert played.reward == reward


async def test_an_evaluation_in_which_nothing_is_scored_gives_no_figure(tmp_path):
    with pytest.raises(SaltstreamError, match="Every evaluation prompt failed.*raises"):
        evaluated([await play(tmp_path, "as_told", ["raises"], ticket=-1)])
