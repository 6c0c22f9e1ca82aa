"""The real buffer and real workers around a fake engine, for fault injection and load."""

import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import msgspec
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from buffer.client.consumer import Consumer
from buffer.client.producer import Producer
from buffer.errors import first_error
from buffer.messages import Group, Position, Prompt, Span, TokenSequence, Trajectory, Weights
from buffer.settings import FullyAsyncSettings, RedisSettings, Rules
from rollout.chat.template import PLAIN_TEMPLATE, Chat, ChatFormat
from rollout.engines.base import Completion, Status, Synced
from rollout.salt import WeightVersion, sync_action
from rollout.service import Worker
from rollout.settings import EngineSettings, EnvSettings, GeneratorSettings, WorkerSpec

RUN = "rig"


def rules(steps=10, batch_size=2, bound=0, on_stale="wait", lease_s=10.0, retries=2, replacements=0, **more):
    """Unless a test asks for pacing, workers run ahead to the bound, which is the hardest case for it."""
    fully_async = FullyAsyncSettings(max_staleness_steps=bound, on_stale=on_stale, **{"pace": False} | more)
    redis = RedisSettings(lease_s=lease_s, timeout_s=20)
    return Rules(
        steps=steps,
        batch_size=batch_size,
        fully_async=fully_async,
        redis=redis,
        retries=retries,
        replacements=replacements,
    )


def prompt_at(ticket):
    return Prompt(ticket, str(ticket), 0, json.dumps({"prompt": f"prompt {ticket}", "n": ticket}))


def group_for(lease, end_version=None, samples=2, tokens=4):
    version = lease.start_version if end_version is None else end_version
    sequence = TokenSequence(
        np.arange(tokens, dtype=np.int32), np.zeros(tokens - 1, np.float32), [Span(1, tokens, version)]
    )
    return Group(
        ticket=lease.prompt.ticket,
        prompt_id=lease.prompt.prompt_id,
        epoch=lease.prompt.epoch,
        lineage=lease.lineage,
        start_version=lease.start_version,
        salt=lease.id,  # lets a test tell which attempt was trained on
        worker="test",
        trajectories=[Trajectory(sequences=[sequence], reward=float(n)) for n in range(samples)],
    )


class FakeEngine:
    """Answers with one token after `delay(request)` seconds."""

    name = "fake"

    def __init__(self, delay=lambda request: 0.001, load_seconds=0.0):
        self.delay, self.load_seconds = delay, load_seconds
        self.id, self.version = str(id(self)), "default"
        self.requests, self.syncs = [], []
        self.open = self.done = self.aborted = 0

    async def generate(self, request):
        self.requests.append(request)
        self.open += 1
        try:
            await asyncio.sleep(self.delay(request))
        except asyncio.CancelledError:
            self.aborted += 1
            raise
        finally:
            self.open -= 1
        self.done += 1
        return Completion(tokens=[1], logprobs=[-1.0], versions=[(self.version, 1)])

    async def sync(self, update):
        plan = sync_action(WeightVersion.parse(self.version), update.version, update.last_flush)
        if plan != "keep":
            await asyncio.sleep(self.load_seconds)
            self.version = str(update.version)
            self.syncs.append((update.version.number, plan == "load_and_flush"))
        return Synced(self.version)

    async def status(self):
        return Status(
            id=self.id,
            version=self.version,
            dtype="float32",
            max_context=10**6,
            progress=self.done,
            open_requests=self.open,
        )

    async def close(self):
        pass


class Rig:
    """Plays the trainer, with no model."""

    def __init__(self, url, rules, tasks, prompts):
        self.url, self.rules, self.tasks = url, rules, tasks
        self.consumer = Consumer(url, RUN, rules, prompts)
        self.batches = []
        self.failures = {}  # by worker name

    async def add_worker(self, engine, name="w"):
        """Returns its producer, and a scope that stops it."""
        producer, scope = Producer(self.url, RUN, name), anyio.CancelScope()
        joined = await producer.beat()

        async def work():
            try:
                with scope:
                    await Worker(producer, lambda *_: engine).run(joined)
            except Exception as error:
                self.failures[name] = error
            finally:
                await producer.connection.close()

        self.tasks.start_soon(work)
        return producer, scope

    async def train(self, steps=None, seconds=0.0):
        for _ in range(self.rules.steps - len(self.batches) if steps is None else steps):
            self.batches.append(await self.consumer.next_batch())
            await anyio.sleep(seconds)
            await self.consumer.publish(Weights("a", self.batches[-1].step, f"v{self.batches[-1].step}"))

    @property
    def groups(self):
        return [group for batch in self.batches for group in batch.groups]

    @property
    def skipped(self):
        return [skip for batch in self.batches for skip in batch.skipped]

    async def counts(self):
        return (await self.consumer.overview()).counts

    def assert_rules_held(self):
        tickets = sorted(item.ticket for item in self.groups + self.skipped)
        assert tickets == list(range(self.rules.steps * self.rules.batch_size + len(self.skipped)))
        for batch in self.batches:
            oldest = min(group.start_version for group in batch.groups)
            assert batch.step - 1 - oldest <= self.rules.fully_async.max_staleness_steps


def word_chat():
    """Numbers up to 999 are tokens of their own, so a fake engine can tell the prompts apart."""
    core = Tokenizer(models.WordLevel({"?": 0, "prompt": 1} | {str(n): n + 2 for n in range(1000)}, "?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return Chat(core, ChatFormat(PLAIN_TEMPLATE, {}, []))


def ticket_of(request):
    return request.tokens[1] - 2


def worker_spec(folder, env=None, engine=None, context=4096, chat=None, **generator):
    (chat or word_chat()).save(Path(folder))
    return WorkerSpec(
        run_name=RUN,
        seed=0,
        dtype="float32",
        max_context_tokens=context,
        chat_folder=str(folder),
        workdir=str(folder),
        env=EnvSettings(**{"name": "tests.support.tasks:Chatter", "processes": 0} | (env or {})),
        engine=EngineSettings(**{"prove_weights": False} | (engine or {})),
        generator=GeneratorSettings(**{"n_samples_per_prompt": 2} | generator),
    )


@asynccontextmanager
async def open_rig(url, folder, rules, seconds=60, prompts=prompt_at, weights=None, **spec):
    try:
        with anyio.fail_after(seconds):
            async with anyio.create_task_group() as tasks:
                rig = Rig(url, rules, tasks, prompts)
                try:
                    await rig.consumer.acquire("here")
                    tasks.start_soon(rig.consumer.keep_alive)
                    encoded = msgspec.json.encode(worker_spec(folder, **spec)).decode()
                    await rig.consumer.start("run", encoded, weights or Weights("a", 0, "v0"), Position())
                    yield rig
                finally:
                    tasks.cancel_scope.cancel()
                    await rig.consumer.connection.close()
    except ExceptionGroup as errors:
        raise first_error(errors) from None


async def eventually(condition):
    """Bounded by the rig's own deadline."""
    while not condition():
        await anyio.sleep(0.005)
