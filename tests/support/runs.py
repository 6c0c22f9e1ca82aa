"""Short real training runs of a tiny model, and what they leave behind."""

import itertools
import json
import secrets
import threading
from collections import Counter
from pathlib import Path

import anyio

from buffer.client.producer import Producer
from buffer.errors import first_error
from rollout.engines.base import Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine
from rollout.salt import WeightVersion
from rollout.service import Worker
from trainer.config.parse import build
from trainer.launch.run import run

ASYNC = "trainer.fully_async"


def tiny_settings(model, folder, changes=None):
    return {
        "run.dir": str(Path(folder) / "run"),
        "model.name": model,
        "model.dtype": "float32",
        "env.name": "tests.support.tasks:Chatter",
        "generator.n_samples_per_prompt": 4,
        "generator.max_new_tokens": 6,
        "generator.max_context_tokens": 256,
        "trainer.steps": 4,
        "trainer.batch_size": 2,
        "trainer.lr": 3e-3,
    } | (changes or {})


def as_arguments(settings):
    return [f"{name}={json.dumps(value)}" for name, value in settings.items()]


def lines(settings, name):
    path = Path(settings["run.dir"]) / f"{name}.jsonl"
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


def assert_accounted(settings, rows):
    """Rules 4 and 7, from the run folder alone."""
    steps, size = settings["trainer.steps"], settings["trainer.batch_size"]
    ledger = lines(settings, "ledger")
    trained = [line for line in ledger if line["outcome"] == "trained"]
    assert [line["step"] for line in lines(settings, "metrics")] == list(range(1, steps + 1))
    assert Counter(line["step"] for line in trained) == dict.fromkeys(range(1, steps + 1), size)
    assert len({(line["epoch"], line["prompt_id"]) for line in ledger}) == len(ledger)
    whole, rest = divmod(len(ledger), rows)
    assert Counter(line["epoch"] for line in ledger) == +Counter(
        dict.fromkeys(range(whole), rows) | {whole: rest}
    )
    for line in trained:
        assert line["staleness"] == line["step"] - 1 - line["start_version"]
        assert 0 <= line["staleness"] <= settings.get(f"{ASYNC}.max_staleness_steps", 0)


class Recorded(EmbeddedEngine):
    """The real embedded engine, with a list of what it was asked."""

    def __init__(self, spec, _view, chat):
        super().__init__(
            spec.dtype,
            spec.max_context_tokens,
            spec.engine.cache_tokens,
            chat.decode,
            processor=chat.processor,
        )
        self.requests, self.syncs, self.proved = [], [], []

    async def generate(self, request):
        if request.seed:  # the check of the cache has none
            self.requests.append(request)
        return await super().generate(request)

    async def sync(self, update):
        synced = await super().sync(update)
        self.syncs.append((update.version.number, synced.flushed))
        self.proved.append(synced.proved)
        return synced


async def run_here(settings, redis, make_engine=Recorded, workers=1):
    """Trainer, workers and task inside this process, which saves each its start-up. Returns the engines."""
    config = build({"env.processes": 0} | settings | {"redis.url": redis.url, "generator.workers": 0})
    engines, ended = [], threading.Event()

    def train():
        try:
            run(config)
        finally:
            ended.set()

    def remember(*args):
        engines.append(make_engine(*args))
        return engines[-1]

    async def work(producer, joined):
        try:
            await Worker(producer, remember).run(joined)
        finally:
            await producer.connection.close()

    try:
        async with anyio.create_task_group() as tasks:
            for index in range(workers):
                producer = Producer(redis.url, config.run.name, f"worker-{index}")
                tasks.start_soon(work, producer, await producer.beat())
            await anyio.to_thread.run_sync(train, abandon_on_cancel=True)
    except ExceptionGroup as errors:
        # A later term stops the trainer. It must read that while Redis is up, or it would retry for minutes.
        redis.client.hset(f"saltstream:{config.run.name}:run", "term", 9 * 10**12)
        await anyio.to_thread.run_sync(ended.wait, 30)
        raise first_error(errors) from None
    return engines


class RecordedVllm(VllmEngine):
    def __init__(self, url, view):
        super().__init__(url, ServerUser(view.run_id, "run", secrets.token_hex(4), view.lease_s))
        self.loads, self.proved = [], []

    async def sync(self, update):
        synced = await super().sync(update)
        if synced.paused_seconds:
            self.loads.append(update.version.number)
            self.proved.append(synced.proved)
        return synced


def on_vllm(*servers):
    """For `run_here`: workers take the servers in turn."""
    urls = itertools.cycle(server.url for server in servers)
    return lambda _spec, view, _chat: RecordedVllm(next(urls), view)


async def load_into(server, path):
    """The tests share one server, which keeps the weights of the last one to use it."""
    run_id = secrets.token_hex(4)
    engine = VllmEngine(server.url, ServerUser(run_id, "run", "w", 5))
    await engine.sync(Update(WeightVersion(run_id, "a", 0), path))
    await engine.close()
