"""One suite for both engines, judged against a plain Hugging Face forward pass in float32."""

import asyncio
import random
import secrets
import shutil
from pathlib import Path

import anyio
import pytest
import torch
import transformers

from rollout.engines.base import Request, Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine
from rollout.errors import EpisodeError, WeightsUnreadable
from rollout.salt import WeightVersion
from rollout.settings import TOP_P_CAP
from tests.support import tiny
from tests.support.tiny import gaps

NOISE, VISIBLE = 1e-4, 1e-2
PROMPT = random.Random(0).choices(range(3, tiny.VOCABULARY), k=200)
BLOCKS = 192  # the part of PROMPT that is whole blocks on vLLM


class Driver:
    def __init__(self, engine, run_id, versions):
        self.engine, self.run_id, self.versions = engine, run_id, versions

    def name_of(self, version, lineage="a"):
        return str(WeightVersion(self.run_id, lineage, version))

    async def sync(self, version, last_flush=-1, lineage="a", path=None):
        target = WeightVersion(self.run_id, lineage, version)
        return await self.engine.sync(Update(target, path or self.versions[version], last_flush))

    async def generate(self, salt, tokens=PROMPT, max_tokens=12, **options):
        return await self.engine.generate(Request(tokens=tokens, max_tokens=max_tokens, salt=salt, **options))

    async def sync_during_a_request(self, last_flush):
        """Returns the reply, and how many of its tokens came before the sync."""
        length = 700 if isinstance(self.engine, EmbeddedEngine) else 1500  # enough to outlast a sync
        running = asyncio.ensure_future(self.generate("s", max_tokens=length))
        await self.generate("other", PROMPT[:8], max_tokens=20)  # by its end, the long one is under way
        await self.sync(1, last_flush)
        reply = await running
        assert [version for version, _ in reply.versions] == [self.name_of(0), self.name_of(1)]
        assert len(reply.tokens) == length
        return reply, reply.versions[0][1]


@pytest.fixture
async def driver(server, versions):
    run_id = secrets.token_hex(4)
    engine = (
        VllmEngine(server.url, ServerUser(run_id, "suite", "w", 5))
        if server
        else EmbeddedEngine("float32", 2048, 8192, tiny.tokenizer().decode)
    )
    driver = Driver(engine, run_id, versions)
    assert (await driver.sync(0)).flushed
    yield driver
    await engine.close()


@pytest.mark.parametrize("temperature", [1.0, 0.7])
async def test_logprobs_are_those_of_the_whole_distribution_at_the_temperature(driver, versions, temperature):
    reply = await driver.generate("s", temperature=temperature)
    assert reply.versions == [(driver.name_of(0), 12)]
    assert gaps(versions[0], PROMPT, reply, temperature).max() < NOISE


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (512, 0.9), (512, 0.3), (20, 0.5), (1, 1.0)])
async def test_a_truncated_sample_says_what_it_was_drawn_from(driver, versions, top_k, top_p):
    """Transformers' own filters are the judge. An ordinary request shares the engine's passes."""
    reply, beside = await asyncio.gather(
        driver.generate("s", temperature=0.7, top_k=top_k, top_p=top_p), driver.generate("s", temperature=0.7)
    )
    with torch.no_grad():
        logits = tiny.plain_model(versions[0])(torch.tensor([PROMPT + reply.tokens])).logits[0] / 0.7
    filters = [transformers.TopKLogitsWarper(top_k), transformers.TopPLogitsWarper(top_p)]
    first, second = reversed(filters) if top_k == TOP_P_CAP else filters
    logprobs = second(None, first(None, logits[len(PROMPT) - 1 : -1])).log_softmax(-1)
    assert list(map(sorted, reply.kept)) == [row.isfinite().nonzero()[:, 0].tolist() for row in logprobs]
    assert reply.logprobs == pytest.approx(logprobs[range(12), reply.tokens].tolist(), abs=NOISE)
    assert not beside.kept and gaps(versions[0], PROMPT, beside, 0.7).max() < NOISE


async def test_temperature_0_is_greedy_alone_and_beside_sampled_requests(driver, versions):
    await assert_greedy_beside_sampled(driver.engine, versions[0])


async def assert_greedy_beside_sampled(engine, path):
    def ask(temperature, seed):
        return engine.generate(Request(tokens=PROMPT, max_tokens=12, temperature=temperature, seed=seed))

    alone = await ask(0, 1)
    first, second, sampled = await asyncio.gather(ask(0, 2), ask(0, 3), ask(0.7, 4))
    with torch.no_grad():
        logits = tiny.plain_model(path)(torch.tensor([PROMPT + alone.tokens])).logits[0, len(PROMPT) - 1 : -1]
    assert alone.tokens == first.tokens == second.tokens == logits.argmax(-1).tolist() != sampled.tokens
    for reply, temperature in ((alone, 1), (first, 1), (sampled, 0.7)):
        assert gaps(path, PROMPT, reply, temperature).max() < NOISE


async def test_samples_follow_the_distribution(driver, versions):
    prompt, draws = PROMPT[:8], 400
    replies = await asyncio.gather(*(driver.generate("s", prompt, 1, seed=seed) for seed in range(draws)))
    with torch.no_grad():
        logprobs = tiny.plain_model(versions[0])(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)
    mean = (logprobs.exp() * logprobs).sum()
    error = ((logprobs.exp() * (logprobs - mean) ** 2).sum() / draws).sqrt()
    assert abs(sum(reply.logprobs[0] for reply in replies) / draws - mean) < 4 * error


async def test_a_seed_repeats_and_a_stop_token_ends_the_reply(driver):
    first = await driver.generate("s", seed=7)
    stop = first.tokens[4]
    again = await driver.generate("s", seed=7, stop_tokens=(stop,))
    assert again.tokens == first.tokens[: first.tokens.index(stop) + 1]


async def test_a_stop_string_ends_the_reply_with_the_token_that_completes_it(driver):
    decode = tiny.tokenizer().decode
    whole = (await driver.generate("s", max_tokens=200, seed=1)).tokens
    end = next(
        n
        for n in range(5, 200)
        if (pair := decode(whole[n - 2 : n])).isascii() and pair not in decode(whole[: n - 1])
    )
    assert (await driver.generate("s", max_tokens=200, seed=1, stop_strings=(pair,))).tokens == whole[:end]


async def test_same_salt_hits_and_a_new_salt_misses(driver):
    hits = [(await driver.generate(salt)).cached_tokens for salt in ("a", "a", "b", None, None)]
    assert [hit >= BLOCKS for hit in hits] == [False, True, False, False, True]
    assert hits[0] == hits[2] == hits[3] == 0


async def test_turn_two_hits_after_a_sync(driver):
    first = await driver.generate("s", max_tokens=40)
    assert not (await driver.sync(1)).flushed
    second = await driver.generate("s", PROMPT + first.tokens + PROMPT[:9])
    assert second.cached_tokens > len(PROMPT)
    assert second.versions == [(driver.name_of(1), 12)]


@pytest.mark.parametrize("old_salt", ["old", None])
async def test_after_a_sync_a_new_salt_is_fresh_and_the_old_one_is_stale(driver, versions, old_salt):
    await driver.generate(old_salt)
    await driver.sync(1)
    assert gaps(versions[1], PROMPT, await driver.generate("new")).max() < NOISE  # the tied head too
    assert gaps(versions[1], PROMPT, await driver.generate(old_salt)).mean() > VISIBLE


async def test_without_the_proof_a_version_still_loads_whole_and_the_proof_can_follow(driver, versions):
    for version, prove in ((1, False), (2, True)):
        update = Update(WeightVersion(driver.run_id, "a", version), versions[version], prove=prove)
        assert (await driver.engine.sync(update)).proved == prove
        assert gaps(versions[version], PROMPT, await driver.generate(f"v{version}")).max() < NOISE


async def test_a_flush_reaches_a_running_request(driver, versions):
    reply, before = await driver.sync_during_a_request(last_flush=1)
    assert gaps(versions[0], PROMPT, reply)[:before].max() < NOISE
    assert gaps(versions[1], PROMPT, reply)[before:].max() < NOISE


async def test_without_a_flush_a_running_request_keeps_its_kv(driver, versions):
    reply, before = await driver.sync_during_a_request(last_flush=-1)
    assert gaps(versions[1], PROMPT, reply)[before : before + 20].mean() > VISIBLE


async def test_a_skipped_versions_flush_is_honoured(driver, versions):
    await driver.generate("s")
    assert (await driver.sync(2, last_flush=1)).flushed
    assert gaps(versions[2], PROMPT, await driver.generate("s")).max() < NOISE


async def test_a_rollback_leaves_no_kv_of_the_earlier_weights(driver, versions):
    await driver.sync(2)
    await driver.generate(None)
    await driver.sync(1, lineage="b")
    reply = await driver.generate(None)
    assert reply.cached_tokens == 0
    assert gaps(versions[1], PROMPT, reply).max() < NOISE


async def test_an_engine_never_goes_back_and_loads_a_version_once(driver, versions):
    await driver.sync(1, lineage="b")
    for late in (driver.sync(1, lineage="b"), driver.sync(0, lineage="b"), driver.sync(2, lineage="a")):
        synced = await late
        assert (synced.version, synced.paused_seconds) == (driver.name_of(1, "b"), 0)
    assert gaps(versions[1], PROMPT, await driver.generate("s")).max() < NOISE


@pytest.mark.parametrize("damage", ["missing", "torn"])
async def test_bad_files_never_reach_the_engine(driver, versions, tmp_path, damage):
    file = Path(shutil.copytree(versions[1], tmp_path / "bad")) / "model.safetensors"
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(WeightsUnreadable, match="missing or damaged"):
        await driver.sync(1, path=str(file.parent))
    reply = await driver.generate("s")
    assert reply.versions == [(driver.name_of(0), 12)]
    assert gaps(versions[0], PROMPT, reply).max() < NOISE


async def test_scoring_uses_no_cached_kv(driver, versions):
    await driver.engine.score(PROMPT[:70])
    await driver.sync(1)
    scored, version = await driver.engine.score(PROMPT[:70])
    assert version == driver.name_of(1)
    assert scored == pytest.approx(
        tiny.plain_logprobs(tiny.plain_model(versions[1]), PROMPT[:70]).tolist(), abs=NOISE
    )


async def test_cancelling_a_request_aborts_it(driver):
    running = asyncio.ensure_future(driver.generate("s", max_tokens=1800))
    await driver.generate("other", PROMPT[:8], max_tokens=5)
    running.cancel()
    await anyio.sleep(0.3)
    before = await driver.engine.status()
    await driver.generate("other", PROMPT[:8], max_tokens=100)
    after = await driver.engine.status()
    assert after.open_requests == 0
    assert (
        after.progress - before.progress < 150
    )  # on vLLM this counts tokens, so a second request would show


async def test_a_token_outside_the_vocabulary_is_the_prompts_fault(driver):
    with pytest.raises(EpisodeError):
        await driver.generate("s", [5, 10**6])
    assert len((await driver.generate("s")).tokens) == 12
