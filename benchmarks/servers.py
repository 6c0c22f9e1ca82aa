"""256 concurrent episodes on one MCP or OpenEnv server, beside that package's own client.

An episode opens a session, makes 4 calls and closes it. Saltstream plays whole episodes in the task's processes, with
chat rendering and reply parsing, against an engine that answers at once. The clients only make the calls. The servers
are those of examples/, and share the cores with whatever calls them.
"""

import asyncio
import json
import sys
import time
from pathlib import Path

import anyio

from benchmarks.common import medians, report, scratch
from rollout.engines.base import Completion, Request
from rollout.tasks.boundary import Callbacks, Job
from rollout.tasks.players import no_outage, open_player
from tests.support.rig import worker_spec
from tests.support.servers import ROOT, Process, free_port
from tests.support.services import OPENENV_PYTHON, listening, openenv_server
from tests.support.templates import chat_for, tokenizer_for

GROUPS, EPISODES, CALLS, ROUNDS = 32, 8, 4, 3
CALL = '<tool_call>\n{"name": "multiply", "arguments": {"a": 6, "b": 7}}\n</tool_call>'

MCP_SERVER = "import runpy; runpy.run_path({!r})['server'].run('streamable-http', port={})"
MCP_TASK = "from rollout import MCP, Tools\ntask = Tools([MCP({!r})], lambda completion: 1.0)"
MCP_EPISODE = """
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
certificates = httpx2.create_ssl_context()
async def episode(url, calls):
    async with httpx2.AsyncClient(verify=certificates, timeout=None) as http:
        async with Client(streamable_http_client(url, http_client=http)) as client:
            await client.list_tools()
            for _ in range(calls):
                assert (await client.call_tool("multiply", {"a": 6, "b": 7})).content[0].text == "42"
"""
OPENENV_EPISODE = """
from openenv import GenericEnvClient
async def episode(url, calls):
    async with GenericEnvClient(base_url=url) as client:
        await client.reset(seed=0)
        for _ in range(calls):
            assert (await client.step({"number": 0})).observation["text"] == "Higher."
"""
TIMED = """
import asyncio, sys, time
async def main(url, episodes, calls):
    await episode(url, 1)
    await asyncio.sleep(0.2)
    began = time.monotonic()
    await asyncio.gather(*(episode(url, int(calls)) for _ in range(int(episodes))))
    print(time.monotonic() - began)
asyncio.run(main(*sys.argv[1:]))
"""


async def compare(folder: Path, task: str, replies: list[str], bare: list[object]) -> dict[str, list[float]]:
    chat = chat_for(tokenizer_for("qwen2_5"))
    spec = worker_spec(folder, {"name": task, "processes": None}, chat=chat, max_turns=len(replies))
    encoded = [list(chat.encode(f"{reply}<|im_end|>")) for reply in replies]

    async def play(number: int) -> None:
        turns = [iter(encoded) for _ in range(EPISODES)]

        async def generate(episode: int, _: Request) -> Completion:
            tokens = next(turns[episode])
            return Completion(
                tokens=tokens, logprobs=[0.0] * len(tokens), versions=[("run:a:0", len(tokens))]
            )

        job = Job(group=str(number), row=json.dumps({"prompt": "?"}), episodes=EPISODES, temperature=1.0)
        for played in await player.play(job, Callbacks(generate, no_outage)):
            assert played.scored and played.turns == len(replies), played.error

    seconds: dict[str, list[float]] = {"Saltstream": [], "client": []}
    async with open_player(spec, chat, print) as player:
        await asyncio.gather(*map(play, range(4)))  # which starts the task's processes
        for _ in range(ROUNDS):
            await anyio.sleep(0.5)
            began = time.monotonic()
            await asyncio.gather(*map(play, range(GROUPS)))
            seconds["Saltstream"].append(time.monotonic() - began)
            printed = await anyio.run_process(
                [*map(str, bare), str(GROUPS * EPISODES), str(CALLS)], stderr=None
            )
            seconds["client"].append(float(printed.stdout))
    return seconds


def main() -> None:
    results, port = {}, free_port()
    with scratch() as folder:
        url = f"http://127.0.0.1:{port}/mcp"
        (folder / "task.py").write_text(MCP_TASK.format(url))
        command = [sys.executable, "-c", MCP_SERVER.format(str(ROOT / "examples/mcp_server.py"), port)]
        server = Process(command, folder / "mcp.log")
        try:
            listening(port, server)
            bare = [sys.executable, "-c", MCP_EPISODE + TIMED, url]
            results["MCP"] = anyio.run(compare, folder, "task.py:task", [CALL] * CALLS + ["42"], bare)
        finally:
            server.kill()
        with openenv_server(ROOT / "examples/openenv_server.py", folder) as (url, _):
            bare = [OPENENV_PYTHON, "-c", OPENENV_EPISODE + TIMED, url]
            results["OpenEnv"] = anyio.run(compare, folder, f"openenv:{url}", ["0"] * CALLS, bare)
    rows = []
    for name, seconds in results.items():
        ours, theirs = (GROUPS * EPISODES / median for median in medians(seconds).values())
        rows.append(
            f"{name}: {ours:.0f} episodes a second, beside the client's {theirs:.0f}: {ours / theirs:.2f} times"
        )
    report("servers", rows, results)


if __name__ == "__main__":
    main()
