"""A judge that is down, a source that fails, a task that leaks: a real worker and Redis, around a fake engine."""

import os
import random
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

from buffer.errors import SaltstreamError
from rollout import Step
from rollout.service import MOST_WARNINGS
from rollout.tasks import outages
from tests.support.rig import FakeEngine, open_rig, prompt_at, rules, word_chat
from tests.support.runs import lines, run_here, tiny_settings

LEAKED = []


@pytest.fixture
def judge(monkeypatch):
    """`refuses` is asked about each call, with its number."""
    monkeypatch.setattr(outages, "LONGEST_PAUSE", 0.02)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.calls += 1
            self.send_response(429 if server.refuses(server.calls) else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.url = 0, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def asks(completion, row, judge):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(judge).close()
    return 1.0


def asks_if_well_formed(completion, row, judge):
    return asks(completion, row, judge) if completion.strip() == "4" else 0.0


def asks_for_each(completions, judge, **_):
    return [asks(text, {}, judge) for text in completions]


class Asks:
    def __init__(self, row, judge):
        self.judge = judge

    def step(self, action):
        return Step(reward=asks(action, {}, self.judge), done=True)


async def train(redis, folder, name, steps=5, prompts=prompt_at, engine=None, **env):
    env = {"name": f"{__name__}:{name}"} | env
    async with open_rig(redis.url, folder, rules(steps, 2), prompts=prompts, env=env) as rig:
        rig.producer, _ = await rig.add_worker(engine or FakeEngine())
        await rig.train()
    rig.assert_rules_held()
    return rig


@pytest.mark.parametrize("name", ["asks", "asks_for_each", "Asks"])
async def test_an_outage_that_outlasts_every_retry_costs_no_prompt(redis, tmp_path, judge, name):
    judge.refuses, engine = lambda call: 8 < call < 120, FakeEngine()
    rig = await train(redis, tmp_path, name, engine=engine, args={"judge": judge.url})
    assert judge.calls >= 120 and not rig.skipped and not any(group.unscored for group in rig.groups)
    told = redis.entries(
        "rig", "errors"
    )  # a check that was under way at either end of it may tell of it again
    assert 1 <= len(told) <= 3 and all(one["kind"] == "outage" and "429" in one["error"] for one in told)
    assert len({request.seed for request in engine.requests}) == 20  # no reply was drawn afresh


async def test_an_outage_is_seen_though_some_replies_never_reach_the_judge(redis, tmp_path, judge):
    class Alternates(FakeEngine):
        async def generate(self, request):
            word = word_chat().encode("4" if len(self.requests) % 2 else "3")
            return replace(await super().generate(request), tokens=list(word))

    judge.refuses = lambda call: 4 < call < 60
    rig = await train(redis, tmp_path, "asks_if_well_formed", engine=Alternates(), args={"judge": judge.url})
    assert sorted(one.reward for group in rig.groups for one in group.trajectories) == [0] * 10 + [1] * 10


@pytest.mark.parametrize("name", ["asks", "asks_for_each"])
async def test_a_judge_that_refuses_a_fifth_of_its_calls_costs_no_prompt(redis, tmp_path, judge, name):
    draws = random.Random(0)
    judge.refuses = lambda _: draws.random() < 0.2
    assert not (await train(redis, tmp_path, name, steps=15, args={"judge": judge.url})).skipped


async def test_a_judge_that_stays_down_ends_the_run(redis, tmp_path, judge):
    judge.refuses = lambda call: call > 8
    with pytest.raises(SaltstreamError, match="(?s)Nearly every episode fails.*429"):
        await train(redis, tmp_path, "asks", args={"judge": judge.url}, outage_s=0.2)


def fails_if_told(completion, row):
    return 1 / row["works"]


async def test_a_source_that_always_fails_stops_the_run_and_is_named(redis, tmp_path):
    def prompts(ticket):
        row = f'{{"prompt": "x", "works": {ticket % 2}}}'
        return replace(prompt_at(ticket), row=row, task=("broken", "fine")[ticket % 2])

    with pytest.raises(SaltstreamError, match="(?s)fails in broken: 16 of its prompts.*ZeroDivisionError"):
        await train(redis, tmp_path, "fails_if_told", steps=50, prompts=prompts)


def fails_on_some(completion, row):
    return 1 / ("3" not in row["prompt"] and len(completion) % 2)


async def test_the_steps_line_shows_what_was_skipped_unscored_or_cut_off(model, tmp_path, redis, capsys):
    (tmp_path / "rows.csv").write_text("prompt\n" + "".join(f"Question {n}?\n" for n in range(4)))
    changes = {"env.name": f"{__name__}:fails_on_some", "data.train": str(tmp_path / "rows.csv")}
    await run_here(settings := tiny_settings(model, tmp_path, changes), redis)
    shown = "\n".join(line for line in capsys.readouterr().out.splitlines() if line.startswith("step"))
    assert "skipped 1" in shown and "unscored " in shown and "truncated " in shown
    assert "unscored" in {entry["kind"] for entry in redis.entries("run", "errors")}
    for line in lines(settings, "metrics"):
        assert line["reward_mean"] == pytest.approx(1 - line["unscored_fraction"])


def leaks(completion, row):
    LEAKED.append(b"x" * 2**25)
    return {"score": 1.0, "held": len(LEAKED), "pid": os.getpid()}


@pytest.mark.slow
async def test_a_process_that_has_grown_is_replaced(redis, tmp_path):
    rig = await train(redis, tmp_path, "leaks", steps=12, processes=1)
    found = [one.metrics for group in rig.groups for one in group.trajectories]
    assert (
        len(found) == 48 and len({one["pid"] for one in found}) > 1 and max(one["held"] for one in found) < 30
    )


def logs_junk(completion, row):
    return {"score": 1.0} | {f"junk {row['n']} {n}": [n] for n in range(200)}


async def test_warnings_about_metrics_are_bounded(redis, tmp_path):
    rig = await train(redis, tmp_path, "logs_junk")
    assert len(rig.producer.report.task_warnings) == MOST_WARNINGS + 1


class Heavy:
    def __init__(self, row):
        self.size = 600_000 * (row["n"] == 1)

    def reset(self):
        return [{"role": "user", "content": "x", "extra": "x" * self.size}]

    def step(self, action):
        return Step(reward=1.0, done=True)


async def test_a_group_that_redis_cannot_take_is_refused_with_the_settings_to_lower(redis, tmp_path):
    redis.client.config_set("proto-max-bulk-len", 2**20)
    rig = await train(redis, tmp_path, "Heavy")
    (skip,) = rig.skipped
    assert "proto-max-bulk-len" in skip.error and "generator.top_k" in skip.error and not rig.failures
