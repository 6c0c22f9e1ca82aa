"""LoRA from end to end, on both engines."""

import asyncio
import random
import secrets
from pathlib import Path

import peft
import pytest
import torch

from buffer.errors import ConfigError
from rollout.engines.base import Request, Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.engines.vllm.api import ServerUser, lora_flags
from rollout.engines.vllm.client import VllmEngine
from rollout.salt import WeightVersion
from tests.support import tiny
from tests.support.runs import ASYNC, Recorded, assert_accounted, on_vllm, run_here, tiny_settings
from tests.support.servers import NO_COMPILING, VllmServer
from tests.support.tasks import ROWS
from trainer.audit import audit

PROMPT = random.Random(0).choices(range(3, tiny.VOCABULARY), k=200)


@pytest.fixture(scope="module")
def lora_vllm(model, tmp_path_factory):
    server = VllmServer(model, tmp_path_factory.mktemp("vllm"), *lora_flags(4), **NO_COMPILING)
    try:
        yield server.ready()
    finally:
        server.stop()


@pytest.fixture(params=["embedded", pytest.param("vllm", marks=pytest.mark.vllm)])
def server(request):
    return request.getfixturevalue("lora_vllm") if request.param == "vllm" else None


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """Two adapters, saved by PEFT itself, each with its model."""
    made = []
    for seed in range(2):
        torch.manual_seed(seed)
        config = peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
        adapted, folder = (
            peft.get_peft_model(tiny.plain_model(model), config),
            tmp_path_factory.mktemp("lora"),
        )
        adapted.save_pretrained(folder)
        made.append((str(folder), adapted.requires_grad_(False)))
    return made


def connect(server, run_id):
    if server:
        return VllmEngine(server.url, ServerUser(run_id, "r", "w", 5))
    return EmbeddedEngine("float32", 2048, 8192)


def gap(adapted, reply, after=0):
    expected = tiny.plain_logprobs(adapted, PROMPT + reply.tokens)[len(PROMPT) - 1 :]
    return (expected - torch.tensor(reply.logprobs)).abs()[after:].max()


async def test_an_adapter_replaced_under_one_name_keeps_old_salts_and_serves_new_ones_fresh(server, adapters):
    run_id = secrets.token_hex(4)
    engine = connect(server, run_id)

    async def sync(version, last_flush=-1):
        await engine.sync(Update(WeightVersion(run_id, "a", version), adapters[version % 2][0], last_flush))

    def generate(salt, tokens=PROMPT, max_tokens=12):
        return engine.generate(Request(tokens=tokens, max_tokens=max_tokens, salt=salt))

    try:
        await sync(0)
        assert gap(adapters[0][1], await generate("old")) < 1e-4
        await sync(1)
        fresh, carried = await generate("new"), await generate("old")
        assert fresh.cached_tokens == 0 and gap(adapters[1][1], fresh) < 1e-4
        assert carried.cached_tokens >= 192 and gap(adapters[1][1], carried) > 1e-2

        running = asyncio.ensure_future(generate("new", max_tokens=800))
        await generate("other", PROMPT[:8], 20)
        await sync(2, last_flush=2)
        reply = await running
        assert len(reply.versions) == 2 and gap(adapters[0][1], reply, after=reply.versions[0][1]) < 1e-4
    finally:
        await engine.close()


async def test_a_probe_beside_running_requests_scores_the_adapter(server, adapters):
    run_id, (folder, adapted) = secrets.token_hex(4), adapters[0]
    engine = connect(server, run_id)
    try:
        await engine.sync(Update(WeightVersion(run_id, "a", 0), folder))
        running = asyncio.gather(*(engine.generate(Request(tokens=PROMPT, max_tokens=200)) for _ in range(3)))
        await engine.generate(Request(tokens=PROMPT[:8], max_tokens=5))
        scores, _ = await engine.score(PROMPT[:24])
        assert not running.done()
        assert scores == pytest.approx(tiny.plain_logprobs(adapted, PROMPT[:24]).tolist(), abs=1e-4)
        assert all(gap(adapted, reply) < 1e-4 for reply in await running)
    finally:
        await engine.close()


async def test_only_the_adapter_travels_and_the_run_resumes_and_passes_the_audit(
    model, tmp_path, redis, server
):
    changes = {
        "trainer.lora.rank": 4,
        "run.audit": True,
        f"{ASYNC}.max_staleness_steps": 1,
        "trainer.lr": 1e-2,
    }
    settings, engines = tiny_settings(model, tmp_path, changes), on_vllm(server) if server else Recorded
    folder = Path(settings["run.dir"])
    await run_here(settings | {"trainer.steps": 2}, redis, engines)
    await run_here(settings, redis, engines)
    assert_accounted(settings, ROWS)
    assert {path.name for path in folder.rglob("*model*.safetensors")} == {"adapter_model.safetensors"}
    result = audit(folder)
    assert result["ok"] and result["steps"][-1]["fresh"]["tokens"] and result["fresh"]["max_gap"] < 1e-4

    trained = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "final")
    change = tiny.plain_logprobs(trained, PROMPT) - tiny.plain_logprobs(tiny.plain_model(model), PROMPT)
    assert change.abs().mean() > 0.01
    with pytest.raises(ConfigError, match="trainer.lora.rank was 4 and is now 8"):
        await run_here(settings | {"trainer.lora.rank": 8, "trainer.steps": 9}, redis)


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["nowhere"], "does not fit this model"), (["lm_head"], "plain linear layers only")],
)
async def test_targets_that_engines_cannot_serve_are_refused_at_start(
    model, tmp_path, redis, targets, message
):
    settings = tiny_settings(
        model, tmp_path, {"trainer.lora.rank": 4, "trainer.lora.target_modules": targets}
    )
    with pytest.raises(ConfigError, match=message):
        await run_here(settings, redis)
    assert not Path(settings["run.dir"]).exists()


@pytest.mark.vllm
async def test_a_server_without_room_for_the_adapter_names_the_flags(vllm, adapters):
    engine = VllmEngine(vllm.url, ServerUser("lora", "r", "w", 5))
    try:
        with pytest.raises(ConfigError, match="--enable-lora --max-lora-rank 8"):
            await engine.sync(Update(WeightVersion("lora", "a", 0), adapters[0][0]))
    finally:
        await engine.close()
