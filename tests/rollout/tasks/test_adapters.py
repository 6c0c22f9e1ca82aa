"""Code written for TRL, verl and SkyRL, unchanged."""

import pytest
from skyrl_gym.envs.base_text_env import BaseTextEnv
from trl.rewards import get_soft_overlong_punishment, think_format_reward  # noqa: F401

from buffer.errors import ConfigError
from rollout import Step
from rollout.errors import EpisodeError
from rollout.settings import EnvSettings
from rollout.tasks.registry import Tasks
from tests.support.scripted import Dictated, play_one
from tests.support.templates import chat_for, tokenizer_for

CHAT = chat_for(tokenizer_for("qwen2_5"))
ASKED = [{"role": "user", "content": "Two and two?"}]
SKYRL = {"prompt": ASKED, "reward_spec": {"ground_truth": "4"}, "extra_info": {"max_turns": 2}}


def exact(completions, answer, **kwargs):
    return [float(completion == truth) for completion, truth in zip(completions, answer, strict=True)]


async def length(prompts, completions, completion_ids):
    return [len(ids) for ids in completion_ids]


def abstains(completions, **kwargs):
    return [None]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 2.0 * (data_source == "sums" and solution_str == ground_truth)}


def picture(completions, image_url, **kwargs):
    return [len(image_url[0])]


OVERLONG = get_soft_overlong_punishment(2, 1)
SEVERAL = [exact, length, abstains]


class Echo(BaseTextEnv):
    def __init__(self, env_config, extras):
        super().__init__()
        self.reward = env_config.bonus + int(extras["reward_spec"]["ground_truth"])

    def step(self, action):
        return {"observations": [], "reward": self.reward, "done": True, "metadata": {}}


async def play(folder, name, row, *replies, **env):
    name = name if name is None or ":" in name else f"{__name__}:{name}"
    return await play_one(
        folder, CHAT, Dictated(CHAT, [f"{reply}<|im_end|>" for reply in replies]), name, row, env
    )


@pytest.mark.parametrize(
    ("name", "row", "reply", "reward"),
    [
        ("exact", {"prompt": "?", "answer": "4"}, "4", 1),
        ("SEVERAL", {"prompt": "?", "answer": "4"}, "4", 3),
        ("think_format_reward", {"prompt": ASKED}, "<think>Hm</think>4", 1),
        ("think_format_reward", {"prompt": ASKED}, "4", 0),
        (
            "compute_score",
            {"prompt": ASKED, "data_source": "sums", "reward_model": {"ground_truth": "4"}},
            "4",
            2,
        ),
        ("OVERLONG", {"prompt": "?"}, "four", -1),
        ("picture", {"prompt": "?", "image_url": "x"}, "4", 1),
        ("skyrl:gsm8k", {"prompt": "?", "answer": "So 1,000 + 4\n#### 1,004"}, "#### 1004", 1),
        (
            "skyrl:gsm8k_multi_turn",
            {"prompt": "?", "answer": 4, "extra_info": {"max_turns": None}},
            "#### 4",
            1,
        ),
        ("skyrl:gsm8k", {"prompt": "?", "answer": "4"}, "#### 4", 1),
    ],
)
async def test_reward_functions_score_as_they_do_at_home(tmp_path, name, row, reply, reward):
    assert (await play(tmp_path, name, row, reply)).reward == reward


async def test_no_reward_at_all_is_an_error(tmp_path):
    with pytest.raises(EpisodeError, match="not None"):
        await play(tmp_path, "abstains", {"prompt": "?"}, "4")


async def test_skyrls_multi_turn_environment_gives_its_own_observations_and_rewards(tmp_path):
    trajectory = await play(tmp_path, "skyrl:gsm8k_multi_turn", SKYRL, "#### 5", "#### 4")
    assert (trajectory.turns, trajectory.reward) == (2, pytest.approx(1.1))
    assert "final numeric answer" in CHAT.decode(trajectory.sequences[0].tokens.tolist())


@pytest.mark.parametrize(("env_class", "reward"), [("gsm8k", 1), ("mine", 7)])
async def test_each_row_may_name_its_own_task(tmp_path, env_class, reward):
    env = {"routes": {"mine": f"{__name__}:Echo"}, "args": {"mine": {"bonus": 3}}}
    assert (await play(tmp_path, None, SKYRL | {"env_class": env_class}, "#### 4", **env)).reward == reward


def test_a_row_cannot_name_code_to_import():
    tasks = Tasks(EnvSettings(), ".")
    with pytest.raises(EpisodeError, match="env.routes"):
        tasks.of({"env_class": f"{__name__}:exact"})
    with pytest.raises(ConfigError, match="It has: .*gsm8k_multi_turn"):
        tasks.of({"env_class": "gsm9k"})


def test_a_column_that_a_reward_function_needs_is_missed_before_the_run():
    with pytest.raises(EpisodeError, match="missing a required argument: 'answer'"):
        Tasks(EnvSettings(name=f"{__name__}:exact"), ".").only.check_row({"prompt": "?"})


class Flood:
    def __init__(self, row):
        pass

    def step(self, action):
        return Step([{"role": "user", "content": "x" * 10**8}])


async def test_an_observation_over_the_limit_is_refused_without_being_tokenised(tmp_path):
    with pytest.raises(EpisodeError, match="the limit is 1048576"):
        await play(tmp_path, "Flood", {"prompt": "?"}, "4")


async def test_a_skyrl_environment_is_told_the_runs_limit_if_its_row_asks_for_more_turns(tmp_path):
    row, engine = SKYRL | {"max_turns": 9}, Dictated(CHAT, ["Hm<|im_end|>", "#### 5<|im_end|>"])
    trajectory = await play_one(tmp_path, CHAT, engine, "skyrl:gsm8k_multi_turn", row, max_turns=2)
    assert (trajectory.finish, trajectory.turns, trajectory.reward) == ("done", 2, pytest.approx(0.1))


async def test_skyrls_search_runs_with_its_configs_defaults(tmp_path):
    row = {"prompt": ASKED, "reward_spec": {"ground_truth": {"target": "four"}}}
    assert (await play(tmp_path, "skyrl:search", row, "<answer>four</answer>")).reward == 1
