"""A worker's own costs: memory with 2,000 episodes in flight, and time for a late turn beside an early one.

The first is a real worker process, whose requests a stand-in for vLLM holds open. Each episode has
a 4,096-token context and an environment with a thread of its own.
"""

import statistics
import time
from collections import defaultdict

import anyio
import msgspec
import psutil
from aiohttp import web

from benchmarks.common import MODEL, redis_server, report, scratch
from buffer.messages import Lease, Prompt
from rollout import Step
from rollout.engines.base import Completion, Status
from rollout.engines.vllm.api import CONTROL, ServerStatus
from rollout.engines.vllm.client import GENERATE, encode_json
from rollout.worker import raise_open_file_limit
from tests.support.rig import RUN, open_rig, rules, worker_spec
from tests.support.scripted import local_maker
from tests.support.servers import Process, free_port

EPISODES, CONTEXT = 2000, 4096
SENTENCE = "The harbour opened at seven and the boats left. "  # 10 tokens


class Wordy:
    def __init__(self, row):
        pass

    def step(self, action):
        return Step([{"role": "user", "content": SENTENCE * 9}])


def long_prompt(ticket):
    return Prompt(
        ticket, str(ticket), 0, msgspec.json.encode({"prompt": SENTENCE * (CONTEXT // 10)}).decode()
    )


async def memory(folder, url, chat) -> float:
    lengths, port = [], free_port()

    async def control(request):
        status = Status(id="x", version="run:a:0", dtype="float32", max_context=10**5, progress=0)
        reply = (
            ServerStatus(status, [], 0, 2**31, True)
            if request.path.endswith("status")
            else {"label": "run:a:0"}
        )
        return web.Response(body=msgspec.json.encode(reply))

    async def generate(request):
        lengths.append(len((await request.json())["token_ids"]))
        await anyio.sleep_forever()

    app = web.Application()
    app.add_routes([web.post(CONTROL + "/{name}", control), web.post(GENERATE, generate)])
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=EPISODES).start()
    task = {
        "env": {"name": "benchmarks.worker_load:Wordy"},  # on threads: isolation.py measures processes
        "context": 2 * CONTEXT,
        "n_samples_per_prompt": 8,
    }
    async with open_rig(url, folder, rules(1, EPISODES // 8), 300, chat=chat, prompts=long_prompt, **task):
        arguments = ["--redis", url, "--run", RUN, "--engine", f"http://127.0.0.1:{port}"]
        worker = Process.module("rollout.worker", *arguments, log=folder / "worker.log")
        try:
            while len(lengths) < EPISODES:
                assert worker.running, worker.output
                await anyio.sleep(0.1)
            assert min(lengths) >= CONTEXT
            return psutil.Process(worker.popen.pid).memory_info().rss / 2**20
        finally:
            worker.kill()
            await runner.cleanup()


async def turn_costs(folder, chat) -> dict[int, float]:
    """From one reply to the next request's bytes, with 64-token replies and 100-token observations."""
    costs, reply = defaultdict(list), [*chat.encode(SENTENCE * 7)[:63], chat.stop_tokens[0]]

    class Instant:
        turn = answered = 0

        async def generate(self, request):
            encode_json(request.tokens)
            self.turn += 1
            costs[self.turn].append(time.perf_counter() - self.answered)
            self.answered = time.perf_counter()
            return Completion(tokens=reply, logprobs=[-1.0] * 64, versions=[("run:a:0", 64)])

    spec = worker_spec(
        folder, {"name": "benchmarks.worker_load:Wordy"}, context=10**5, n_samples_per_prompt=1, max_turns=40
    )
    for _ in range(50):
        maker = local_maker(spec, chat, Instant())
        await maker.make(Lease("id", Prompt(0, "0", 0, '{"prompt": "Hi"}'), "a", 0, 0), "w", "float32")
    return {turn: 1000 * statistics.median(costs[turn]) for turn in (2, 40)}


def main() -> None:
    from trainer.model_files.tokenizer import (
        load_tokenizer,
    )  # the worker imports this module, and must not load torch

    raise_open_file_limit()
    chat = load_tokenizer(MODEL)[2]
    with scratch() as folder, redis_server(folder) as redis:
        megabytes, costs = anyio.run(memory, folder, redis.url, chat), anyio.run(turn_costs, folder, chat)
    rows = [
        f"{EPISODES} episodes in flight: {megabytes:.0f} MB",
        f"turn 2: {costs[2]:.2f} ms; turn 40: {costs[40]:.2f} ms, {costs[40] / costs[2]:.2f}x",
    ]
    report("worker_load", rows, {"megabytes": megabytes, "turn_ms": costs})


if __name__ == "__main__":
    main()
