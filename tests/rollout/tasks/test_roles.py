"""Agents whose calls belong to different players, and what the model then learns from each call."""

import asyncio
from contextlib import suppress

import openai
import pytest

from buffer.messages import episodes_of, pack_groups, unpack_groups
from buffer.policy import scored_alike
from tests.support.scripted import play_each, sampled_text
from tests.support.servers import ROOT
from tests.support.templates import chat_for, tokenizer_for
from trainer.algorithms.steps import Annotator
from trainer.config.parse import build
from trainer.episode_view import episode_lines

CHAT = chat_for(tokenizer_for("qwen2_5"))


def user(text):
    return {"role": "user", "content": text}


async def ask(base_url, model, messages):
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        said = (
            (await client.chat.completions.create(model=model, messages=messages)).choices[0].message.content
        )
    return [*messages, {"role": "assistant", "content": said}]


async def duel(row, base_url):
    """Both players and the judge share one conversation. The higher number wins, and `again` asks for more turns."""
    history = await ask(base_url, "x", [user("x?")])
    history = await ask(base_url, "o", [*history, user("o?")])
    history = await ask(base_url, "judge", [*history, user("Fair?")])
    while history[-1]["content"] == "again":
        history = await ask(base_url, "judge", [*history, user("Fair?")])
    x_won = 1 if history[1]["content"] > history[3]["content"] else -1
    return {"score": 0.5, "roles": row.get("roles", {"x": x_won, "o": -x_won, "judge": None})}


def advantages(group, **settings):
    """By the text that was sampled."""
    config = build({"model.name": "m", "env.name": "none", "trainer.advantage": "centred"} | settings)
    [group] = unpack_groups(pack_groups([group]))
    samples = Annotator(config).from_rewards([group])
    return {
        sampled_text(CHAT, one.sequence).replace("<|im_end|>", ""): set(
            one.advantages[one.sequence.sampled()].round(2)
        )
        for one in samples
    }


@pytest.mark.parametrize("credit", ["episode", "turn"])
async def test_each_role_has_its_own_reward_and_baseline_and_a_judge_is_not_trained(tmp_path, credit):
    group = await play_each(tmp_path, CHAT, f"{__name__}:duel", ["91a", "82b", "73c", "46d"])
    # With a KL term every sample is kept, even one with no advantage.
    assert advantages(group, **{"trainer.credit": credit, "trainer.kl_coef": 0.1}) == {
        **{x: {0.5} for x in "987"},
        **{o: {-0.5} for o in "123"},
        "4": {-1.5},
        "6": {1.5},
    }
    assert not scored_alike(group, None)
    assert scored_alike(await play_each(tmp_path, CHAT, f"{__name__}:duel", ["91a", "82b"]), None)
    text = "\n".join(episode_lines(episodes_of(group)[0]))
    assert (
        "Reward 0.5 (x 1, o -1)" in text
        and "reply 2, as o (reward -1)" in text
        and "as judge (not trained)" in text
    )


async def test_no_role_gains_from_a_limit_and_a_judge_stays_untrained(tmp_path):
    scripts = ["91a", "28b", ["7", "3", "again"]]
    group = await play_each(tmp_path, CHAT, f"{__name__}:duel", scripts, max_turns=4)
    assert group.trajectories[2].roles == {"x": -1, "o": -1, "judge": None}
    found = advantages(group, **{"trainer.kl_coef": 0.1})
    assert found.keys() == set("912873") and found["7"] == found["2"] and found["3"] == found["1"]
    alone = await play_each(tmp_path, CHAT, f"{__name__}:duel", scripts[2:], max_turns=4)
    assert advantages(alone, **{"trainer.kl_coef": 0.1}) == {}


async def test_a_judge_that_is_cut_off_masks_no_player(tmp_path):
    scripts = [["9", "1", "a long verdict"], ["2", "8", "a long verdict"]]
    group = await play_each(tmp_path, CHAT, f"{__name__}:duel", scripts, max_new_tokens=4)
    assert advantages(group, **{"trainer.mask_truncated": True}).keys() == set("9128")


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        (None, "gives no reward to 'judge'"),
        ({"x": 1, "o": 0, "jugde": None}, "gives no reward to 'judge'"),
        (["x", "o"], '"roles" must be a dict'),
        ({"x": "won", "o": 0, "judge": None}, "must be a finite number"),
    ],
)
async def test_a_name_without_a_reward_fails_the_episode(tmp_path, roles, message):
    group = await play_each(tmp_path, CHAT, f"{__name__}:duel", ["91a"], {"roles": roles})
    assert not group.trajectories and message in group.unscored[0].error


@pytest.mark.services
async def test_in_tictactoe_each_winning_move_is_ahead_of_the_same_seats_losing_ones(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / ".venv-services/python")
    games = {"A": "03142", "B": "041286", "C": "031485", "D": "63748"}
    scripts = [[f"{name}{turn} [{cell}]" for turn, cell in enumerate(cells)] for name, cells in games.items()]
    row = {"game": "TicTacToe-v0-train"}
    group = await play_each(tmp_path, CHAT, f"{ROOT}/examples/tictactoe.py:play", scripts, row, max_turns=18)
    winners = {
        name: int(one.roles["second"] == 1) for name, one in zip(games, group.trajectories, strict=True)
    }
    assert winners == {"A": 0, "B": 1, "C": 1, "D": 0}
    moves = advantages(group)
    for seat in (0, 1):
        own = {text: value for text, (value,) in moves.items() if int(text[1]) % 2 == seat}
        won = [value for text, value in own.items() if winners[text[0]] == seat]
        lost = [value for text, value in own.items() if winners[text[0]] != seat]
        assert min(won) > 0 > max(lost)


async def delegates(row, base_url):
    history = await ask(base_url, "policy", [user("Plan.")])
    await ask(base_url, "policy", [user("Look it up.")])
    history = await ask(base_url, "policy", [*history, user("Go on.")])
    with suppress(openai.BadRequestError):
        await ask(base_url, "policy", [*history, user("flood " * 100)])
    if row["summarise"]:
        await ask(base_url, "policy", [history[0], user("In short.")])
    if row.get("fail"):
        raise RuntimeError("A bug")
    return {"score": 1, "why": "it ended"}


async def test_an_agent_that_gets_round_a_full_context_is_done_and_its_episode_says_how(tmp_path):
    name = f"{__name__}:delegates"
    group = await play_each(tmp_path, CHAT, name, ["abcd"], {"summarise": True}, context=400)
    [one] = group.trajectories
    assert (one.finish, one.truncated, one.notes) == ("done", False, {"why": "it ended"})
    text = [line.strip() for line in episode_lines(episodes_of(group)[0])]
    assert [line[:40] for line in text[2:] if not line.startswith("=")] == [
        "user | Plan.",
        "assistant | a",
        "* A new context begins, with none of the",
        "user | Look it up.",
        "assistant | b",
        "* This goes on from reply 1",
        "user | Go on.",
        "assistant | c",
        "* No room for a reply: the context would",
        "user | flood flood flood flood flood flo",
        "* History dropped: of the 4 messages up ",
        "user | Plan.",
        "user | In short.",
        "assistant | d",
        "note | [why] it ended",
    ]
    gave_up = await play_each(tmp_path, CHAT, name, ["abc"], {"summarise": False}, context=400)
    assert gave_up.trajectories[0].finish == "length"
    failed = await play_each(tmp_path, CHAT, name, ["abcd"], {"summarise": True, "fail": True}, context=400)
    assert not failed.trajectories and "A bug" in failed.unscored[0].error


async def fans_out(row, base_url):
    if (said := (await ask(base_url, "policy", [user("Plan.")]))[-1]["content"]) != "f":
        return int(said)
    [refusal] = await asyncio.gather(ask(base_url, "policy", [user("flood " * 200)]), return_exceptions=True)
    await ask(base_url, "policy", [user("Another part of the plan.")])
    raise ExceptionGroup("A sub-agent failed", [refusal]) if row["grouped"] else refusal


@pytest.mark.parametrize("grouped", [False, True])
async def test_a_call_beside_a_refused_one_does_not_spare_the_episode_its_floor(tmp_path, grouped):
    name, row = f"{__name__}:fans_out", {"grouped": grouped}
    group = await play_each(tmp_path, CHAT, name, ["1", ["-1"], "fa"], row, context=400)
    assert [(one.reward, one.finish) for one in group.trajectories] == [
        (1, "done"),
        (-1, "done"),
        (-1, "length"),
    ]


async def judged_at_length(row, base_url):
    history = await ask(base_url, "player", [user("Go.")])
    with suppress(openai.BadRequestError):
        await ask(base_url, "judge", [user("flood " * 100)])
    return {"score": 0, "roles": {"player": int(history[-1]["content"]), "judge": None}}


async def test_a_judge_that_has_no_room_masks_no_player(tmp_path):
    group = await play_each(tmp_path, CHAT, f"{__name__}:judged_at_length", ["1", "0"], context=400)
    assert advantages(group, **{"trainer.mask_truncated": True}) == {"1": {0.5}, "0": {-0.5}}
