import asyncio
import math
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from buffer.errors import ConfigError
from rollout.engines.base import Request, Update
from rollout.engines.embedded import sampler
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.engines.embedded.scheduler import Job, Scheduler
from rollout.salt import WeightVersion
from tests.support import checkpoints, tiny


async def serving(path, cache_tokens=4096, context=2048, dtype="float32"):
    engine = EmbeddedEngine(dtype, context, cache_tokens)
    await engine.sync(Update(WeightVersion("run", "a", 0), path))
    return engine


def related_prompts(count, length):
    rng = random.Random(1)
    stem = rng.choices(range(3, tiny.VOCABULARY), k=length)
    return [
        stem[: rng.randrange(length)] + rng.choices(range(3, 300), k=rng.randint(1, 20)) for _ in range(count)
    ]


async def assert_exact(engine, path, prompts):
    requests = [Request(tokens=p, max_tokens=4 + i % 9, salt="s", seed=i) for i, p in enumerate(prompts)]
    replies = await asyncio.gather(*map(engine.generate, requests))
    await engine.close()
    model = tiny.plain_model(path)
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = tiny.plain_logprobs(model, prompt + reply.tokens)[len(prompt) - 1 :]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    return replies


@pytest.mark.parametrize("model_type", tiny.QUIRKS)
async def test_every_supported_architecture_matches_its_plain_forward_pass(model_type, tmp_path):
    path = tiny.save_quirky(tmp_path, model_type)
    await assert_exact(await serving(path), path, related_prompts(6, 40))


@pytest.mark.parametrize("kind", ["joined", "gemma4"])
async def test_looped_layers_and_towers_with_infinite_bounds_are_served(kind, tmp_path):
    path = getattr(checkpoints, kind)(tmp_path)
    await assert_exact(await serving(path), path, related_prompts(3, 20))


async def test_a_cache_that_holds_one_request_still_serves_many(versions):
    await assert_exact(
        await serving(versions[0], cache_tokens=1, context=100), versions[0], related_prompts(24, 60)
    )


async def test_prompts_longer_than_one_pass_are_prefilled_in_chunks(versions):
    prompts = [random.Random(seed).choices(range(3, 300), k=1300) for seed in range(2)]
    await assert_exact(await serving(versions[0]), versions[0], prompts)


async def test_a_group_shares_one_prefill(versions):
    replies = await assert_exact(await serving(versions[0]), versions[0], [list(range(3, 53))] * 8)
    assert [reply.cached_tokens for reply in replies] == [0] + [49] * 7


@pytest.mark.parametrize(
    ("model_type", "changes", "named"),
    [
        ("qwen3_5_text", tiny.HYBRIDS["qwen3_5_text"], "recurrent layers"),
        ("mamba", {}, "recurrent layers"),
        ("recurrent_gemma", {"block_types": ["recurrent", "attention"], "lru_width": 64}, "packed tokens"),
        ("llama4_text", {"intermediate_size_mlp": 64, "num_local_experts": 2}, "packed tokens"),
        ("bloom", {}, "packed tokens"),
        ("opt", {}, "packed tokens"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
    ],
)
async def test_a_model_that_would_be_served_wrongly_is_refused_by_name(model_type, changes, named, tmp_path):
    with pytest.raises(ConfigError, match=f"cannot serve.*{named}.*Use vLLM"):
        await serving(tiny.save_model(tmp_path, model_type, **changes))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
async def test_on_cuda_a_sync_loads_in_place(versions):
    engine = await serving(versions[0])
    await engine.sync(Update(WeightVersion("run", "a", 1), versions[1]))
    await assert_exact(engine, versions[1], related_prompts(12, 60))


@settings(max_examples=150)
@given(st.data())
def test_the_scheduler_gives_each_job_the_kv_of_its_own_prefix_and_salt(data):
    """A slot's contents are modelled as the salt and prefix that were computed into it."""
    slots = data.draw(st.integers(12, 30))
    scheduler, contents, running = Scheduler(slots), {}, []
    prompts = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=8), st.sampled_from(["a", None]))
    arrivals = data.draw(st.lists(st.lists(prompts, max_size=4), max_size=8))
    for turn in range(200):
        asked = arrivals[turn] if turn < len(arrivals) else []
        arrived = [Job(Request(tokens=tokens, max_tokens=4, salt=salt)) for tokens, salt in asked]
        running = [job for job in running + arrived if not job.ended]
        if not running and turn >= len(arrivals):
            return
        if turn < len(arrivals) and data.draw(st.integers(0, 5)) == 0:
            scheduler.flush()
            contents.clear()
        work, sampling = scheduler.schedule(arrived)
        written = [(item.job, p) for item in work for p in range(len(item.job.slots))[-item.count :]]
        assert len({job.slots[p] for job, p in written}) == len(written)
        contents |= {job.slots[p]: (job.request.salt, job.tokens[: p + 1]) for job, p in written}
        for job in sampling:
            assert job.slots[-1] in {other.slots[p] for other, p in written}
            for position, slot in enumerate(job.slots):
                assert slot < slots
                assert contents[slot] == (job.request.salt, job.tokens[: position + 1])
        for job in sampling:
            job.append(data.draw(st.integers(0, 1)), 0.0, "version")
    pytest.fail("some job never finished")


def test_a_row_of_nan_draws_a_real_token_so_that_only_its_group_is_void(monkeypatch):
    monkeypatch.setattr(sampler, "head_logits", lambda model, rows: rows)
    job = SimpleNamespace(request=Request(tokens=[1], max_tokens=1), slots=[0], random=random.Random(0))
    ((token, logprob, _),) = sampler.sample(None, torch.full((1, 1000), torch.nan), {0: 0}, [job])
    assert token < 1000 and math.isnan(logprob)
