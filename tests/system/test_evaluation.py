import asyncio
import json
import random

import pytest

from buffer.client import evaluation
from buffer.client.connection import RedisConnection
from buffer.messages import Prompt
from rollout import Step
from tests.support.rig import RUN, FakeEngine, eventually, open_rig, rules
from tests.support.runs import ASYNC, assert_accounted, lines, run_here, tiny_settings
from tests.support.tasks import ROWS


async def test_evaluation_runs_before_during_and_after_and_never_enters_training(model, tmp_path, redis):
    (tmp_path / "eval.csv").write_text(
        "id,prompt\n" + "".join(f"held-out-{n},Question {ROWS + n}?\n" for n in range(5))
    )
    changes = {"data.eval": str(tmp_path / "eval.csv"), "trainer.eval_every": 4, "generator.eval_samples": 3}
    settings = tiny_settings(
        model, tmp_path, changes | {f"{ASYNC}.max_staleness_steps": 2, "trainer.steps": 6}
    )
    await run_here(settings, redis, workers=2)
    settings["trainer.steps"] = 14
    await run_here(settings, redis)
    assert_accounted(settings, ROWS)
    results = lines(settings, "eval")
    assert [(r["step"], r["versions"]) for r in results] == [(step, [step]) for step in (0, 4, 6, 8, 12, 14)]
    assert {(r["prompts"], r["samples_per_prompt"]) for r in results} == {(5, 3)}
    assert (
        results[-1]["reward_mean"] > results[0]["reward_mean"]
        and results[-1]["pass@3"] > results[0]["pass@1"]
    )
    assert "held-out" not in json.dumps(lines(settings, "ledger") + redis.entries("run", "groups"))


class Picky:
    """Even prompts give equal rewards, and so do all from 100 on. Prompt -7 always fails."""

    turn = 0

    def __init__(self, row):
        self.n = row["n"]

    async def step(self, action):
        assert self.n != -7
        Picky.turn += 1
        return Step(reward=Picky.turn if self.n % 2 and self.n < 100 else 1, done=True)


PICKY = {"name": f"{__name__}:Picky"}


@pytest.mark.parametrize("fault", ["worker", "redis"])
async def test_evaluation_outlives_a_lost_worker_or_an_emptied_redis(redis, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(evaluation, "WINDOW", 8)
    prompts = [Prompt(-n, str(n), 0, json.dumps({"prompt": "x", "n": -n})) for n in range(1, 31)]
    async with open_rig(redis.url, tmp_path, rules(lease_s=1), env=PICKY) as rig:
        engine = FakeEngine(lambda _: 0.05)
        _, first = await rig.add_worker(engine, "first")
        scoring = asyncio.ensure_future(rig.consumer.evaluate(prompts))
        await eventually(lambda: engine.done > 20)
        assert redis.client.scard(f"saltstream:{RUN}:eval_open") <= 8
        first.cancel() if fault == "worker" else redis.client.flushall()
        await rig.add_worker(FakeEngine(), "second")
        scores = await scoring
        await rig.train()
    rig.assert_rules_held()
    assert [score.ticket for score in scores] == [prompt.ticket for prompt in prompts]
    assert [score.ticket for score in scores if not score.rewards] == [-7]


@pytest.mark.parametrize("bound", [0, 2])
async def test_groups_with_equal_rewards_are_replaced_until_the_batch_is_full(redis, tmp_path, bound):
    settings = rules(steps=5, batch_size=3, bound=bound, replacements=50)
    async with open_rig(redis.url, tmp_path, settings, env=PICKY) as rig:
        await rig.add_worker(FakeEngine())
        await rig.train()
    rig.assert_rules_held()
    assert all(group.ticket % 2 for group in rig.groups)
    assert {(skip.reason, skip.ticket % 2) for skip in rig.skipped} == {("zero_variance", 0)}


async def test_equal_rewards_that_arrive_just_before_a_batch_is_taken_stay_out_of_it(
    redis, tmp_path, monkeypatch
):
    rng, call = random.Random(0), RedisConnection.call

    async def slow_take(connection, op, *rest, **options):
        await asyncio.sleep(0.1 if op == "take" else 0)
        return await call(connection, op, *rest, **options)

    monkeypatch.setattr(RedisConnection, "call", slow_take)
    settings = rules(steps=6, batch_size=3, bound=4, replacements=50)
    async with open_rig(redis.url, tmp_path, settings, env=PICKY) as rig:
        await rig.add_worker(FakeEngine(lambda _: rng.uniform(0, 0.1)))
        await rig.train()
    rig.assert_rules_held()
    assert all(group.ticket % 2 for group in rig.groups)


async def test_a_solved_task_cannot_stall_the_run(redis, tmp_path):
    def solved(ticket):
        return Prompt(ticket, str(ticket), 0, '{"prompt": "x", "n": 100}')

    async with open_rig(
        redis.url, tmp_path, rules(steps=3, replacements=5), prompts=solved, env=PICKY
    ) as rig:
        await rig.add_worker(FakeEngine())
        await rig.train()
    rig.assert_rules_held()
    assert [len(batch.skipped) for batch in rig.batches] == [5, 5, 5]
