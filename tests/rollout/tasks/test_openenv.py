"""Real OpenEnv servers on loopback."""

import json
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LoopbackServer

from buffer.errors import ConfigError
from rollout.tasks.registry import load_task
from tests.support.scripted import Dictated, calling, play_each, play_one, results
from tests.support.servers import ROOT
from tests.support.services import openenv_server
from tests.support.templates import chat_for, tokenizer_for

CHAT = chat_for(tokenizer_for("qwen2_5"))
UNRULY = Path(__file__).with_name("unruly_openenv.py")


def move(how, points=None):
    return json.dumps({"how": how, "points": points})


@pytest.mark.services
async def test_a_reply_is_the_value_of_an_actions_only_field(tmp_path):
    with openenv_server(ROOT / "examples/openenv_server.py", tmp_path) as (url, _):
        scripts = [["five", "1", '```json\n{"number": 9}\n```', " 7\n"]]
        [one] = (await play_each(tmp_path, CHAT, f"openenv:{url}", scripts, {"seed": 0})).trajectories
    opening, *told = (message["content"] for message in one.messages if message["role"] == "user")
    assert opening.startswith("Guess my number") and '"type": "integer"' in opening
    assert told[0].startswith("Error: number: Input should be a valid integer") and told[1:] == [
        "Higher.",
        "Lower.",
    ]
    assert (one.reward, one.scored, one.finish) == (1, True, "done")


@pytest.mark.services
async def test_rewards_and_failures(tmp_path):
    async def play(*scripts):
        row = {"prompt": "Play.", "level": 2}
        return await play_each(tmp_path, CHAT, f"openenv:{url}", scripts, row, {"timeout_s": 2}, max_turns=3)

    with openenv_server(UNRULY, tmp_path, "game") as (url, _):
        group = await play(
            [move("go", 1), move("go"), move("end", -3)],
            [move("go", 1)],
            [move("go", 1), "stall"],
            [move("end")],
            [move("go", 1), move("raise")],
            [move("hang")],
        )
        env = {"unfinished_reward": 0}
        scripts = [[move("go", -5), "stall"]]
        [preset] = (
            await play_each(tmp_path, CHAT, f"openenv:{url}", scripts, env=env, max_turns=2)
        ).trajectories
        assert [turn.reward for turn in preset.transitions] == [0, 0]
        [lost] = (await play([move("go", -5), move("go", -5), "stall"])).trajectories
        assert [turn.reward for turn in lost.transitions] == [-5, -5, 0] and not lost.scored
        slow = Dictated(CHAT, [move("end", 1) + "<|im_end|>"], seconds=2)  # which outlasts the server's pings
        assert (await play_one(tmp_path, CHAT, slow, f"openenv:{url}")).reward == 1
        deaths = [(await play([move("die")])).unscored[0].error for _ in range(2)]
    assert [(one.reward, one.scored) for one in group.trajectories] == [(-2, True), (3, True), (-2, False)]
    [opening] = {one.messages[0]["content"] for one in group.played}
    assert opening.startswith("Play.\n\n") and '"level": 2' in opening and "swordfish" not in opening
    abstained, raised, hung = (one.error for one in group.unscored)
    assert abstained == "" and "EXECUTION_ERROR: the board is broken" in raised
    assert hung == f"The OpenEnv server {url} took longer than env.timeout_s = 2 when asked to take a step"
    assert "failed when asked to take a step" in deaths[0] and "failed when asked to reset" in deaths[1]


@pytest.mark.services
async def test_a_server_with_tools_and_one_session_at_a_time(tmp_path):
    scripts = [
        [calling("buy", count=n), "Enough", calling("buy", count="x"), calling("buy", count=0)]
        for n in range(1, 7)
    ]
    with openenv_server(UNRULY, tmp_path, "shop") as (url, _):
        group = await play_each(tmp_path, CHAT, f"openenv:{url}", scripts, env={"processes": None})
    assert [one.reward for one in group.trajectories] == [1, 2, 3, 4, 5, 6]
    bought, mistyped = results(group.trajectories[1])
    assert bought == "Bought 2" and mistyped.startswith("Error: ")
    assert '"description": "Buy some."' in CHAT.decode(group.sequences[0].tokens.tolist())


@pytest.mark.parametrize("answer", ["<html>", '{"type": "observation", "data": {"observation": 3}}', None])
async def test_a_server_that_answers_nonsense_is_named(tmp_path, answer):
    async def socket(request):
        await (connection := web.WebSocketResponse()).prepare(request)
        async for _ in connection:
            await connection.send_str(answer)
        return connection

    app = web.Application()
    app.add_routes([web.get("/ws" if answer else "/other", socket)])
    async with LoopbackServer(app) as server:
        url = f"http://user:secret@127.0.0.1:{server.port}"
        [one] = (await play_each(tmp_path, CHAT, f"openenv:{url}", ["a"])).unscored
    assert ("is not OpenEnv" if answer else "404") in one.error and "secret" not in one.error


def test_only_a_url_is_taken():
    with pytest.raises(ConfigError, match="a running server's URL"):
        load_task("openenv:openenv/echo_env", {}, ".")
