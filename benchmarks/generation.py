"""Tokens per second for 32 concurrent three-turn episodes, in float32 on all cores.

A worker on vLLM is set beside a bare HTTP loop that sends the very same requests, and a worker on
the embedded engine beside both. A worker's clock runs from its first request until the trainer holds
the batch. Every round starts with a salt that has nothing cached, and the first is not counted.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import AsyncExitStack

import aiohttp
import anyio
import msgspec

from benchmarks.common import MODEL, medians, redis_server, report, scratch, vllm_server
from buffer.messages import Prompt, Weights
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import GENERATE, VllmEngine, encode_json
from rollout.model.allocator import keep_freed_memory
from rollout.model.models import load_model
from rollout.tasks.builtin.stock import Stock
from tests.support.rig import open_rig, rules
from trainer.model_files.tokenizer import load_tokenizer

ROUNDS = 5
ROWS = Stock.prompts(turns=3, entries=6)


def prompt_at(ticket):
    return Prompt(ticket, str(ticket), 0, msgspec.json.encode(ROWS[ticket]).decode())


class Gated:
    """Holds requests back until it is this engine's turn."""

    def __init__(self, *args):
        super().__init__(*args)
        self.gate, self.waiting = asyncio.Event(), 0

    async def generate(self, request):
        self.waiting += 1
        await self.gate.wait()
        return await super().generate(request)


class Embedded(Gated, EmbeddedEngine):
    pass


class Vllm(Gated, VllmEngine):
    episodes: dict = defaultdict(list)

    async def _post(self, path, body, reply):
        if path == GENERATE:
            self.episodes[asyncio.current_task()].append(body)
        return await super()._post(path, body, reply)


async def worker_round(rig, engine, path) -> float:
    while engine.waiting < 32:
        await anyio.sleep(0.05)
    began = time.perf_counter()
    engine.gate.set()
    batch = await rig.consumer.next_batch()
    rate = sum(len(s.logprobs) for group in batch.groups for s in group.sequences) / (
        time.perf_counter() - began
    )
    engine.gate, engine.waiting = asyncio.Event(), 0
    await rig.consumer.publish(Weights("a", batch.step, path))
    while engine.waiting < 32:  # the reload is over before the next contestant starts
        await anyio.sleep(0.05)
    return rate


async def bare_round(url: str) -> float:
    async def play(bodies) -> int:
        tokens = 0
        for body in bodies:
            async with http.post(
                url + GENERATE, data=encode_json(body | {"cache_salt": body["cache_salt"] + "-bare"})
            ) as reply:
                tokens += len((await reply.json())["choices"][0]["token_ids"])
        return tokens

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), headers={"Content-Type": "application/json"}
    ) as http:
        began = time.perf_counter()
        tokens = await asyncio.gather(*map(play, Vllm.episodes.values()))
        Vllm.episodes.clear()
        return sum(tokens) / (time.perf_counter() - began)


async def contest(folder, url: str) -> dict[str, list[float]]:
    path, chat = str(folder / "weights"), load_tokenizer(MODEL)[2]
    load_model(MODEL, "float32", packed=False).save_pretrained(path)
    engines = {
        "embedded": Embedded("float32", 512, 32768),
        "vLLM": Vllm(url, ServerUser("run", "rig", "w", 10)),
    }
    rates, rigs = defaultdict(list), {}
    async with AsyncExitStack() as stack:
        for name, engine in engines.items():
            redis = stack.enter_context(redis_server(folder))
            task = {"env": {"name": "stock"}, "context": 512, "n_samples_per_prompt": 8, "max_new_tokens": 16}
            source = {"chat": chat, "prompts": prompt_at, "weights": Weights("a", 0, path)}
            rigs[name] = await stack.enter_async_context(
                open_rig(redis.url, folder, rules(99, 4), 3600, **source, **task)
            )
            await rigs[name].add_worker(engine)
        for _ in range(1 + ROUNDS):
            for name, engine in engines.items():
                rates[name].append(await worker_round(rigs[name], engine, path))
            rates["bare HTTP"].append(await bare_round(url))
    return {name: values[1:] for name, values in rates.items()}


def main() -> None:
    with scratch() as folder, vllm_server(MODEL, folder) as server:
        results = anyio.run(contest, folder, server.url)
    rate = medians(results)
    rows = [f"{name}: {value:.1f} tokens/s" for name, value in rate.items()]
    rows.append(f"worker on vLLM: {rate['vLLM'] / rate['bare HTTP']:.1%} of the bare loop")
    report("generation", [*rows, f"embedded: {rate['embedded'] / rate['vLLM']:.2f} times vLLM"], results)


if __name__ == "__main__":
    keep_freed_memory()
    main()
