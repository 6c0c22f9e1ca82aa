"""Both engines with more requests than they have room for. The checks after a sync must not wait in that queue."""

import asyncio
import random
import re
import secrets

import anyio
import pytest

from buffer.messages import Probe, Weights
from rollout.engines.base import Request
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine
from tests.rollout.engines.test_engines import NOISE, Driver
from tests.support import tiny
from tests.support.rig import FakeEngine, eventually, open_rig, rules
from tests.support.runs import ASYNC, Recorded, RecordedVllm, assert_accounted, lines, run_here, tiny_settings
from tests.support.servers import NO_COMPILING, VllmServer
from tests.support.tasks import ROWS
from tests.support.tiny import gaps

pytestmark = pytest.mark.timeout(600)

CONTEXT, CACHE_TOKENS, REPLY_TOKENS = 1024, 2048, 400
SEATS = 4  # how many requests vLLM may run at once
SMALL_SERVER = [
    *("--max-model-len", CONTEXT),
    *("--block-size", 32),
    *("--num-gpu-blocks-override", CACHE_TOKENS // 32),
    *("--max-num-seqs", SEATS),
]

# The tokens in each episode's prompt, and in the urgent request's. The long one does not fit beside two episodes.
NO_SEAT, NO_CACHE = (8, 8), (600, 1000)


@pytest.fixture(scope="module")
def small_vllm(model, tmp_path_factory):
    server = VllmServer(model, tmp_path_factory.mktemp("small"), *SMALL_SERVER, **NO_COMPILING)
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture(params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)], scope="module")
def server(request):
    return request.getfixturevalue("small_vllm") if request.param == "vllm" else None


@pytest.fixture
async def driver(server, versions):
    run_id = secrets.token_hex(4)
    user = ServerUser(run_id, "full", "w", 5)
    engine = VllmEngine(server.url, user) if server else EmbeddedEngine("float32", CONTEXT, CACHE_TOKENS)
    driver = Driver(engine, run_id, versions)
    await driver.sync(0)
    yield driver
    await engine.close()


def random_tokens(count, seed):
    return random.Random(seed).choices(range(3, tiny.VOCABULARY), k=count)


async def assert_checks_go_first(engine, path, lengths, noise=NOISE):
    """The checks must be answered before any episode ends, so they cannot have waited for room."""
    episode_length, urgent_length = lengths
    prompts = [random_tokens(episode_length, seed) for seed in range(3 * SEATS)]
    episodes = [
        asyncio.ensure_future(engine.generate(Request(tokens=prompt, max_tokens=REPLY_TOKENS, seed=seed)))
        for seed, prompt in enumerate(prompts)
    ]
    try:
        # The first check may arrive before the episodes do. By its end, they have filled the engine.
        for seed in (100, 101):
            prompt = random_tokens(urgent_length, seed)
            reply = await engine.generate(Request(tokens=prompt, max_tokens=20, urgent=True))
            scored, _ = await engine.score(prompt)
        assert not any(episode.done() for episode in episodes)
        assert gaps(path, prompt, reply).max() < noise
        assert scored == pytest.approx(
            tiny.plain_logprobs(tiny.plain_model(path), prompt).tolist(), abs=noise
        )

        # Those that gave way were running when the checks came, so they are among the first to end.
        while sum(episode.done() for episode in episodes) < SEATS:
            await asyncio.wait(
                [one for one in episodes if not one.done()], return_when=asyncio.FIRST_COMPLETED
            )
        for prompt, episode in zip(prompts, episodes, strict=True):
            if episode.done():
                assert len(episode.result().tokens) == REPLY_TOKENS
                assert gaps(path, prompt, episode.result()).max() < noise
    finally:
        for episode in episodes:
            episode.cancel()


async def test_checks_are_answered_first_when_the_cache_is_full(driver, versions):
    await assert_checks_go_first(driver.engine, versions[0], NO_CACHE)
    assert not (await driver.engine.status()).warning


@pytest.mark.parametrize("server", [pytest.param("vllm", marks=pytest.mark.vllm)], indirect=True)
async def test_checks_are_answered_first_when_vllm_has_no_free_seat(server, driver, versions):
    def preemptions():
        return float(
            re.search(r"(?m)^vllm:num_preemptions_total\S* (\S+)", server.http("GET", "/metrics"))[1]
        )

    before = preemptions()
    await assert_checks_go_first(driver.engine, versions[0], NO_SEAT)
    # The cache had room for all, so episodes gave way only to the four checks, and at most one to each.
    assert 1 <= preemptions() - before <= 4


EPISODES = 32  # in a batch


class Crowded:
    """An engine whose first check of the cache is held back until a batch of episodes has had time to fill it."""

    sent = ended = 0
    most_ended_during_a_check = 0

    async def generate(self, request):
        # Only an episode's request has a seed.
        if request.seed:
            self.sent += 1
            reply = await super().generate(request)
            self.ended += 1
            return reply
        while self.sent < EPISODES or self.ended < SEATS:
            await anyio.sleep(0.01)
        before = self.ended
        reply = await super().generate(request)
        self.most_ended_during_a_check = max(self.most_ended_during_a_check, self.ended - before)
        return reply


class CrowdedEmbedded(Crowded, Recorded):
    pass


class CrowdedVllm(Crowded, RecordedVllm):
    pass


@pytest.mark.parametrize("bound", [0, 3])
async def test_a_run_with_far_more_episodes_than_fit_hands_no_group_back(
    model, tmp_path, redis, server, bound
):
    changes = {
        "trainer.steps": 2,
        "trainer.batch_size": 4,
        "generator.n_samples_per_prompt": EPISODES // 4,
        "generator.max_new_tokens": 64,
        "env.args.turns": 1,
        "engine.cache_tokens": 400,
        "engine.timeout_s": 4,
        f"{ASYNC}.max_staleness_steps": bound,
    }
    settings = tiny_settings(model, tmp_path, changes)
    make_engine = (lambda _spec, view, _chat: CrowdedVllm(server.url, view)) if server else CrowdedEmbedded
    (engine,) = await run_here(settings, redis, make_engine)
    assert_accounted(settings, ROWS)
    assert [line["returned_groups"] for line in lines(settings, "metrics")] == [0, 0]
    assert engine.sent == 2 * EPISODES
    assert engine.most_ended_during_a_check < EPISODES / 2


PROBE = Probe([3, 4], [-1.0])


class SlowProbe(FakeEngine):
    """Answers the probe only after its status has been read 20 times, which takes four times the timeout."""

    reads = 0

    def __init__(self, makes_progress):
        super().__init__()
        self.makes_progress = makes_progress

    async def score(self, tokens):
        answer_at = self.reads + 20
        await eventually(lambda: self.reads >= answer_at)
        return PROBE.logprobs, self.version

    async def status(self):
        self.reads += 1
        self.done += self.makes_progress
        return await super().status()


@pytest.mark.parametrize("makes_progress", [True, False])
async def test_a_check_may_outlast_the_timeout_only_while_the_engine_makes_progress(
    redis, tmp_path, caplog, makes_progress
):
    weights = Weights("a", 0, "v0", probe=PROBE)
    async with open_rig(
        redis.url, tmp_path, rules(steps=1), weights=weights, engine={"timeout_s": 0.25}
    ) as rig:
        await rig.add_worker(SlowProbe(makes_progress))
        if makes_progress:
            await rig.train()
            assert "Handing all work back" not in caplog.text
        else:
            await eventually(lambda: rig.failures)
            assert "did not answer the probe, and made no progress" in str(rig.failures["w"])
