"""The embedded engine as it runs on a GPU, on a CPU with stand-ins for the kernel and for CUDA graphs."""

import asyncio
import subprocess

import pytest
import torch

from buffer.errors import ConfigError, SaltstreamError
from rollout.engines.base import Request, Update
from rollout.engines.embedded import model_runner, paged_attention
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.engines.embedded.kv_store import slots_that_fit
from rollout.salt import WeightVersion
from tests.rollout.engines.test_embedded import assert_exact, related_prompts
from tests.rollout.engines.test_engines import assert_greedy_beside_sampled
from tests.support import replay, tiny
from tests.support.servers import ROOT, VLLM_PYTHON
from tests.system.test_lora import PROMPT, adapters, gap  # noqa: F401


@pytest.fixture(autouse=True)
def recorded(monkeypatch):
    """The graphs that have been recorded. A GPU records real ones."""
    steps, real = [], model_runner.capture_for

    def capture_for(model):
        capture = real(model) or replay.capture
        return lambda step: steps.append(step) or capture(step)

    monkeypatch.setattr(model_runner, "capture_for", capture_for)
    return steps


async def serving(path, cache_tokens=4096, context=2048):
    engine = EmbeddedEngine("float32", context, cache_tokens, kernels="fused")
    await engine.sync(Update(WeightVersion("run", "a", 0), path))
    return engine


async def assert_fused_and_exact(engine, path, prompts):
    await assert_exact(engine, path, prompts)
    status = await engine.status()
    assert "fused attention" in status.note and not status.warning


@pytest.mark.parametrize("name", tiny.REVEALING)
async def test_many_requests_match_the_plain_forward_pass(tmp_path, recorded, name):
    path = tiny.save_revealing(tmp_path, name)
    await assert_fused_and_exact(await serving(path), path, related_prompts(20, 120))
    assert len(recorded) == 3  # for 32, 16 and 8 requests


@pytest.mark.parametrize("name", tiny.QUIRKS)
async def test_every_supported_architecture_matches_its_plain_forward_pass(tmp_path, name):
    path = tiny.save_quirky(tmp_path, name)
    await assert_exact(engine := await serving(path), path, related_prompts(3, 40))
    status = await engine.status()
    assert ("fused attention" in status.note) == (name != "gpt_oss") and not status.warning  # it has sinks


async def test_greedy_requests_share_a_graph_with_sampled_ones(versions, recorded):
    await assert_greedy_beside_sampled(await serving(versions[0]), versions[0])
    assert recorded


async def test_a_graphs_padding_touches_no_slot_of_a_full_cache(versions):
    await assert_fused_and_exact(await serving(versions[0], 1, 100), versions[0], related_prompts(12, 60))


async def test_weights_are_overwritten_under_the_same_graph_and_salts_and_flushes_hold(versions, recorded):
    engine = await serving(versions[0])

    async def ask(salt, version):
        reply = await engine.generate(Request(tokens=PROMPT, max_tokens=8, salt=salt))
        assert reply.versions == [(f"run:a:{version}", 8)]
        return reply.cached_tokens, bool(tiny.gaps(versions[version], PROMPT, reply).max() < 1e-4)

    assert await ask("old", 0) == (0, True)
    await engine.sync(Update(WeightVersion("run", "a", 1), versions[1]))
    assert [await ask("new", 1), await ask("old", 1)] == [(0, True), (199, False)]
    running = asyncio.ensure_future(engine.generate(Request(tokens=PROMPT, max_tokens=500, salt="new")))
    await ask("other", 1)
    await engine.sync(Update(WeightVersion("run", "a", 2), versions[2], last_flush=2))
    (_, before), _ = (reply := await running).versions
    assert tiny.gaps(versions[2], PROMPT, reply)[before:].max() < 1e-4
    assert await ask("old", 2) == (0, True) and len(recorded) == 1
    await engine.close()


async def test_an_adapter_is_overwritten_under_the_same_graph(adapters, recorded):  # noqa: F811
    engine = await serving(adapters[0][0])
    for version, (path, adapted) in enumerate(adapters):
        await engine.sync(Update(WeightVersion("run", "a", version), path))
        reply = await engine.generate(Request(tokens=PROMPT, max_tokens=8, salt=f"v{version}"))
        assert gap(adapted, reply) < 1e-4
    assert len(recorded) == 1
    await engine.close()


async def test_a_wrong_kernel_is_caught_aloud_and_replies_stay_exact(versions, monkeypatch):
    real = paged_attention.paged_attention
    monkeypatch.setattr(
        paged_attention, "paged_attention", lambda q, k, v, table, *rest: real(q, k, v, table.roll(1), *rest)
    )
    await assert_exact(engine := await serving(versions[0]), versions[0], related_prompts(6, 40))
    status = await engine.status()
    assert "portable attention" in status.note and "attention failed its self-check" in status.warning


async def test_a_graph_that_ignores_its_inputs_is_caught_aloud(versions, monkeypatch):
    monkeypatch.setattr(
        model_runner, "capture_for", lambda _: lambda step: (lambda kept: lambda: kept)(step())
    )
    await assert_exact(engine := await serving(versions[0]), versions[0], related_prompts(6, 40))
    warning = (await engine.status()).warning
    assert "CUDA graph failed its self-check" in warning


async def test_running_out_of_memory_names_the_settings(versions, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    engine = await serving(versions[0])
    monkeypatch.setattr("rollout.engines.embedded.sampler.head_logits", fail)
    with pytest.raises(SaltstreamError, match="^The embedded engine ran out.*Lower engine.cache_tokens"):
        await engine.generate(Request(tokens=PROMPT, max_tokens=1))
    await engine.close()


def test_the_cache_takes_what_is_spare_within_what_it_can_use():
    assert slots_that_fit(10**9, 10**4, 4096) == 10**5
    assert slots_that_fit(10**11, 10**4, 256) == 2 * 512 * 256
    with pytest.raises(ConfigError, match="Raise engine.memory_share"):
        slots_that_fit(10**7, 10**4, 4096)


@pytest.mark.vllm
@pytest.mark.parametrize("action", ["interpret", "compile"])
def test_the_triton_kernel(action, tmp_path):
    """vLLM's environment is the one that has Triton."""
    environment = {"TRITON_INTERPRET": str(int(action == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [VLLM_PYTHON, "-m", "tests.support.triton_kernel", action]
    done = subprocess.run(
        command, cwd=ROOT, env=environment | {"HOME": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stdout.count("ok") == 6, done.stdout + done.stderr[-3000:]
