"""Tools from real MCP servers, over stdio and over HTTP on loopback."""

import sys
from pathlib import Path

import pytest

from buffer.errors import ConfigError
from rollout import MCP
from rollout.tasks.registry import load_task
from tests.support.scripted import calling, play_each, results
from tests.support.servers import Process, free_port, running
from tests.support.services import listening
from tests.support.templates import chat_for, tokenizer_for

CHAT = chat_for(tokenizer_for("qwen2_5"))
SERVER = str(Path(__file__).with_name("unruly_mcp.py"))
TASK = """
from rollout import MCP, Tools
def {function}(n: int):
    return 2 * n
task = Tools([MCP({server}), {function}], lambda completion, transcript: len(transcript))
"""
STDIO = f"{[sys.executable, SERVER]}, env={{'GIVEN': '!'}}"


async def play(folder, server, *scripts, function="double", **env):
    (folder / "task.py").write_text(TASK.format(server=server, function=function))
    return await play_each(folder, CHAT, "task.py:task", [[*script, "Done"] for script in scripts], env=env)


@pytest.mark.slow
async def test_each_episode_has_a_server_of_its_own_and_the_model_sees_its_mistakes(tmp_path, monkeypatch):
    monkeypatch.setenv("A_SECRET", "leaked")
    counts = [calling("add", n=1), calling("double", n=4), calling("add", n=1), calling("act", how="secret")]
    errs = [calling("add", n="x"), calling("act", how="refuse"), calling("add", n=5), calling("sub")]
    first, second = (await play(tmp_path, STDIO, counts, errs, processes=None)).trajectories
    assert (results(first), first.reward) == (["1", "8", "2", "none!"], 10)
    mistyped, refused, own, unknown = results(second)
    assert (
        mistyped.startswith("Error: ")
        and "not now" in refused
        and own == "5"
        and "double, add, act" in unknown
    )
    assert '"name": "add"' in CHAT.decode(first.sequences[0].tokens[: first.transitions[0].start].tolist())


@pytest.mark.slow
async def test_a_server_that_misbehaves_costs_only_its_episode_and_is_not_left_running(tmp_path):
    scripts = [[calling("act", how=how)] for how in ("die", "hang", "babble", "picture")]
    group = await play(
        tmp_path, STDIO, [calling("add", n=1), calling("act", how="spawn")], *scripts, timeout_s=12
    )
    assert [results(one)[0] for one in group.trajectories] == ["1"]
    died, hung, babbled, picture = (one.error for one in group.unscored)
    assert "unruly_mcp.py failed when asked to run act" in died and "closed" in died
    assert "took longer than env.timeout_s = 12 when asked to run act" in hung
    assert "not MCP" in babbled and "An image cannot be shown" in picture
    assert not running("unruly_mcp.py") and not running("sleep 87654")


@pytest.mark.slow
async def test_episodes_do_not_take_turns_to_wait_for_a_command_that_never_starts(tmp_path):
    group = await play(tmp_path, repr("sleep 98765"), *[[]] * 12, timeout_s=1)
    assert all("sleep 98765 took longer" in one.error for one in group.unscored) and not group.trajectories
    assert sum("before this one" in one.error for one in group.unscored) >= 8 and not running("sleep 98765")


@pytest.mark.slow
async def test_a_server_over_http(tmp_path):
    port = free_port()
    server, url = (
        Process([sys.executable, SERVER, port], tmp_path / "log"),
        repr(f"http://127.0.0.1:{port}/mcp?key=k9"),
    )
    try:
        listening(port, server)
        group = await play(tmp_path, url, [calling("add", n=3)], [calling("act", how="hang")], timeout_s=3)
        assert results(group.trajectories[0]) == ["3"] and "took longer" in group.unscored[0].error
        assert "has a tool 'add', and so" in (await play(tmp_path, url, [], function="add")).unscored[0].error
        errors = [
            (await play(tmp_path, url, [calling("act", how="die")])).unscored[0].error for _ in range(2)
        ]
    finally:
        server.kill()
    assert "failed when asked to run act" in errors[0] and "failed when asked to start a session" in errors[1]
    assert "k9" not in str(errors)


def test_a_missing_command_or_package_is_named(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="no-such-server"):
        MCP("no-such-server --flag")
    monkeypatch.setitem(sys.modules, "mcp", None)
    (tmp_path / "task.py").write_text(TASK.format(server=STDIO, function="double"))
    with pytest.raises(ConfigError, match='pip install "mcp'):
        load_task("task.py:task", {}, str(tmp_path))
