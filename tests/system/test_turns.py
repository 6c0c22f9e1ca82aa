"""Synchronous runs in which the engine sleeps while the trainer computes."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio
from anyio.from_thread import run as run_on_loop

from buffer.client.producer import Producer
from buffer.messages import WorkerReport, WorkerState
from rollout.service import Worker
from tests.support import runs
from tests.support.runs import Recorded, lines, on_vllm, run_here, tiny_settings
from trainer.audit import audit
from trainer.launch.turns import Turns
from trainer.launch.workers import OwnWorkers
from trainer.learner.learner_group import LearnerGroup


async def test_every_engine_is_asleep_during_every_backward_pass(model, tmp_path, redis, server, monkeypatch):
    """On vLLM the two workers share one server."""
    engines, asleep, loop = [], [], anyio.lowlevel.current_token()
    make, backward = on_vllm(server) if server else Recorded, LearnerGroup.backward

    def turns(_, consumer):
        return Turns(consumer, lambda: ["worker-0", "worker-1"], [])

    def watched(self, *arguments):
        asleep.append([run_on_loop(engine.status, token=loop).asleep for engine in engines])
        return backward(self, *arguments)

    monkeypatch.setattr(OwnWorkers, "turns", turns)
    monkeypatch.setattr(LearnerGroup, "backward", watched)
    monkeypatch.setattr(runs, "Worker", partial(Worker, takes_turns=True))
    monkeypatch.setattr(runs, "Producer", lambda url, run, name: Producer(url, run, f"{name}-ending"))
    changes = {"run.audit": True, "trainer.steps": 3, "trainer.eval_every": 1, "data.eval_fraction": 0.2}
    settings = tiny_settings(model, tmp_path, changes)
    await run_here(settings, redis, lambda *args: engines.append(make(*args)) or engines[-1], workers=2)
    assert asleep == [[True, True]] * 3
    assert [line["step"] for line in lines(settings, "eval")] == [0, 1, 2, 3]
    assert audit(Path(settings["run.dir"]))["ok"]


async def test_a_report_of_an_earlier_sleep_does_not_count_and_no_server_starts_in_the_trainers_turn():
    answers, server = iter(["v1", "", "v2"]), SimpleNamespace(start_after=None)

    async def request_sleep():
        return "v2"

    async def overview():
        assert server.start_after is None
        report = WorkerReport(name="own.0-ending", asleep_at=next(answers))
        return SimpleNamespace(workers=[WorkerState(report, 0, 0)])

    turns = Turns(
        SimpleNamespace(request_sleep=request_sleep, overview=overview), lambda: ["own.0"], [server]
    )
    await turns.take_gpu()
    assert next(answers, None) is None and not server.start_after.is_set()
    turns.return_gpu()
    assert server.start_after.is_set()
