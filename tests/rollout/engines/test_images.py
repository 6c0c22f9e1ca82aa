"""The embedded engine samples with images as the model's own pass does, whatever shares its cache and its passes."""

import asyncio

import pytest
import torch

from rollout.engines.base import Images, Request, Update
from rollout.engines.embedded import engine as embedded
from rollout.engines.embedded.scheduler import PassLimits
from rollout.salt import WeightVersion
from tests.support import tiny_vision
from tests.support.tiny_vision import chat_of, file_of, picture

FILES = {"a": file_of(picture(0)), "b": file_of(picture(1)), "c": file_of(picture(2, 8, 32))}


async def assert_samples_as_plain(path):
    chat, plain = chat_of(path), tiny_vision.plain_model(path)
    engine = embedded.EmbeddedEngine("float32", 256, 2048, processor=chat.processor)
    await engine.sync(Update(WeightVersion("run", "a", 0), path, prove=False))

    async def ask(names, salt="s"):
        placeholder = chat.processor.placeholder
        tokens, spans = chat.expanded([9, 8, *[placeholder, 7] * len(names), 6], list(names), FILES)
        images = Images(spans, {name: FILES[name] for name in names}, placeholder) if names else None
        reply = await engine.generate(Request(tokens=tokens, max_tokens=5, salt=salt, images=images))
        with torch.no_grad():
            wanted = tiny_vision.plain_logprobs(
                plain, chat, tokens + reply.tokens, [FILES[name] for name in names]
            )
        assert reply.logprobs == pytest.approx(wanted[-5:].tolist(), abs=1e-4)
        return reply.cached_tokens, len(tokens)

    cached, length = await ask("a")
    assert (cached, await ask("a"), await ask("b")) == (0, (length - 1, length), (2, length))
    assert await ask("a", salt="other") == (0, length)
    await asyncio.gather(*map(ask, ["ac", "ab", "", "ca", "cc", "b"]))
    await engine.flush()
    assert await ask("a") == (0, length)
    await engine.sleep()
    await engine.sync(Update(WeightVersion("run", "a", 1), path, prove=False))
    engine._encoder._recent.clear()
    await ask("bc")
    await engine.close()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
@pytest.mark.parametrize("pass_tokens", [5, 1024])
async def test_images_in_the_cache_and_across_passes(vision_model, monkeypatch, family, pass_tokens):
    monkeypatch.setattr(embedded, "CPU_LIMITS", PassLimits(pass_tokens, 256))
    await assert_samples_as_plain(vision_model(family))
