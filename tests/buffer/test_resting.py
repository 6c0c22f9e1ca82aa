"""`data.rest_epochs`, on the real buffer and worker. Even prompts are always solved, and odd ones only sometimes."""

import json

import pytest
from msgspec.structs import replace

from buffer.messages import Prompt
from buffer.policy import scored_alike
from tests.support.rig import FakeEngine, open_rig, rules

ROWS = 16


def solved(completions, n, **_):
    return [1.0 if row % 2 == 0 else float(sample % 2) for sample, row in enumerate(n)]


def tidy(completions, **_):
    return [float(sample) for sample in range(len(completions))]


def always(completions, **_):
    return [1.0] * len(completions)


def partly(completions, **_):
    return [1.0, *[None] * (len(completions) - 1)]


both = [solved, tidy]


def prompt_at(ticket):
    epoch, row = divmod(ticket, ROWS)
    return Prompt(ticket, str(row), epoch, json.dumps({"prompt": f"prompt {row}", "n": row}))


async def train(redis, folder, task="solved", steps=40, bound=1, replacements=0, **resting):
    chosen = replace(rules(steps, 4, bound, replacements=replacements), **resting)
    async with open_rig(
        redis.url, folder, chosen, prompts=prompt_at, env={"name": f"{__name__}:{task}"}
    ) as rig:
        await rig.add_worker(FakeEngine())
        await rig.train()
    rig.assert_rules_held()
    redis.client.flushall()
    return rig


async def test_resting_gives_half_as_many_groups_with_a_gradient_again(redis, tmp_path):
    plain, rested = await train(redis, tmp_path), await train(redis, tmp_path, rest_epochs=5)
    useful = [sum(not scored_alike(group, None) for group in rig.groups) for rig in (plain, rested)]
    assert len(plain.groups) == len(rested.groups) and useful[1] >= 1.5 * useful[0]
    assert {(skip.reason, int(skip.prompt_id) % 2) for skip in rested.skipped} == {("rested", 0)}


@pytest.mark.parametrize("replacements", [0, 2])
async def test_a_prompt_sits_out_that_many_epochs(redis, tmp_path, replacements):
    rig = await train(redis, tmp_path, steps=24, bound=0, replacements=replacements, rest_epochs=2)
    rested = sorted(skip.epoch for skip in rig.skipped if (skip.prompt_id, skip.reason) == ("8", "rested"))
    assert rested[:4] == [1, 2, 4, 5]


@pytest.mark.parametrize("replacements", [0, 2])
async def test_a_group_with_an_unscored_episode_does_not_rest(redis, tmp_path, replacements):
    rig = await train(redis, tmp_path, "partly", 12, replacements=replacements, rest_epochs=2)
    assert {skip.reason for skip in rig.skipped} == ({"zero_variance"} if replacements else set())


async def test_it_follows_the_named_reward(redis, tmp_path):
    assert not (await train(redis, tmp_path, "both", 12, rest_epochs=1)).skipped
    assert (await train(redis, tmp_path, "both", 12, rest_epochs=1, replace_on="solved")).skipped


async def test_a_run_whose_prompts_all_rest_goes_on(redis, tmp_path):
    rig = await train(redis, tmp_path, "always", 12, rest_epochs=100)
    assert len(rig.groups) == 48 and len(rig.skipped) >= 100 * ROWS
