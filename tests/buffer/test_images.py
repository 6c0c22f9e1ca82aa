"""Redis holds each image once, for as long as a ticket needs it. The engine is a fake, and the processor is real."""

import hashlib
import json

import pytest
import redis as redis_py

from buffer.messages import Prompt
from tests.support.rig import RUN, FakeEngine, eventually, open_rig, rules
from tests.support.tiny_vision import chat_of, file_of, picture

# Tickets 0 and 1 have the same picture, and so on. Each group shows one more, in its second turn.
FILES = [file_of(picture(seed)) for seed in range(20)]


def prompt_at(ticket):
    file = FILES[abs(ticket) // 2]
    mark = f"[image:{(name := hashlib.sha256(file).hexdigest()[:32])}]"
    return Prompt(
        ticket, str(ticket), 0, json.dumps({"prompt": f"{mark}?", "image": mark}), images={name: file}
    )


@pytest.fixture
def opened(redis, tmp_path, vision_model):
    env = {"name": "tests.support.tasks:Looker", "args": {"turns": 3}}
    settings = {"env": env, "chat": chat_of(vision_model("qwen3_vl")), "n_samples_per_prompt": 8}
    return lambda rules: open_rig(redis.url, tmp_path, rules, prompts=prompt_at, **settings)


def everything(redis):
    """All values, with no compression."""
    client = redis_py.from_url(redis.url)
    read = {b"string": client.get, b"hash": client.hvals, b"stream": client.xrange}
    values = [read[kind](key) for key in client.scan_iter() if (kind := client.type(key)) in read]
    return [value if isinstance(value, bytes) else repr(value).encode() for value in values]


async def test_one_copy_serves_every_sample_turn_and_group_and_goes_with_the_last(redis, opened):
    async with opened(rules(steps=2, batch_size=2)) as rig:
        await rig.add_worker(FakeEngine())
        await eventually(lambda: len(redis.entries(RUN, "groups")) == 2)
        values = everything(redis)
        await rig.train(1)
        assert [one.turns for group in rig.groups for one in group.trajectories] == [3] * 16
        files = {file for group in rig.groups for file in group.images.values()}
        assert len(files) == 2 and FILES[0] in files
        assert [sum(value.count(file) for value in values) for file in files] == [1, 1]
        assert sum(map(len, values)) < 40_000
        await rig.consumer.checkpointed(1)
        assert not files & set(everything(redis))

        [score] = await rig.consumer.evaluate([prompt_at(-30)])
        assert len(score.images) == 1 and FILES[15] not in everything(redis)
        await rig.train(1)
        await rig.consumer.finish()
        assert not redis.client.keys("*image*")


@pytest.mark.parametrize("played", [False, True], ids=["of prompts", "of groups"])
async def test_images_that_redis_loses_cost_no_prompt(redis, opened, played):
    async with opened(rules(steps=3, batch_size=2, lease_s=2)) as rig:
        if played:
            await rig.add_worker(FakeEngine())
            await eventually(lambda: len(redis.entries(RUN, "groups")) == 2)
        assert redis.client.delete(*redis.client.keys("*:image:*"))
        if not played:
            await rig.add_worker(FakeEngine())
        await rig.train()
    rig.assert_rules_held()
    assert not rig.skipped and all(
        len(group.images) == 2 and all(group.images.values()) for group in rig.groups
    )
