"""Sync or async, flush and salt in every combination, judged by what is really sent."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.runs import ASYNC, assert_accounted, lines, run_here, tiny_settings
from tests.support.tasks import ROWS

MODES = {
    "sync": {},
    "async at bound 0": {f"{ASYNC}.enabled": True},
    "async": {f"{ASYNC}.max_staleness_steps": 2, f"{ASYNC}.pace": False},
}


@pytest.mark.parametrize("salt", [True, False], ids=["salt", "no salt"])
@pytest.mark.parametrize("flag", [True, False], ids=["flush", "no flush"])
@pytest.mark.parametrize("mode", MODES)
async def test_events_and_requests_follow_the_settings(model, tmp_path, redis, caplog, mode, flag, salt):
    changes = {
        f"{ASYNC}.clear_kv_cache_on_weight_sync": flag,
        "generator.use_cache_salt": salt,
        "trainer.steps": 6,
    }
    settings = tiny_settings(model, tmp_path, MODES[mode] | changes)
    (engine,) = await run_here(settings, redis)
    assert_accounted(settings, ROWS)

    flushes = flag or mode == "sync"
    events = redis.entries("run", "events")
    each_step = ["weight_version", "cache_flush"] if flushes else ["weight_version"]
    expected = [
        ("run_started", 0),
        *((kind, step) for step in range(1, 7) for kind in each_step),
        ("run_finished", 6),
    ]
    assert [(event["type"], int(event["version"])) for event in events] == expected
    assert engine.syncs[0] == (0, True)
    assert {flushed for _, flushed in engine.syncs[1:]} == {flushes}

    ledger = lines(settings, "ledger")
    salts = [f"run:{events[0]['lineage']}:v{line['start_version']}" if salt else None for line in ledger]
    assert sorted(str(request.salt) for request in engine.requests) == sorted(map(str, salts * 4 * 2))
    assert [line["salt"] for line in ledger] == [name or "none" for name in salts]
    assert (max(line["staleness"] for line in ledger) > 0) == (mode == "async")
    assert ("age of cached KV is unbounded" in caplog.text) == (not salt and not flushes)


async def test_the_salt_changes_nothing_in_synchronous_training(model, tmp_path, redis):
    runs = [
        tiny_settings(model, tmp_path / str(salt), {"generator.use_cache_salt": salt})
        for salt in (True, False)
    ]
    sent = [sorted(request.tokens for request in (await run_here(run, redis))[0].requests) for run in runs]
    assert sent[0] == sent[1]
    salted, plain, initial = (
        torch.cat([tensor.flatten() for _, tensor in sorted(load_file(folder / "model.safetensors").items())])
        for folder in (*(Path(run["run.dir"]) / "final" for run in runs), Path(model))
    )
    assert (salted - plain).norm() < 1e-3 * (salted - initial).norm()


async def test_a_batch_with_no_advantage_still_publishes_a_version(model, tmp_path, redis):
    (tmp_path / "flat.py").write_text("def reward(completion, row):\n    return 1")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Hello"}')
    changes = {"env.name": f"{tmp_path}/flat.py:reward", "data.train": str(tmp_path / "rows.jsonl")}
    settings = tiny_settings(model, tmp_path, changes)
    (engine,) = await run_here(settings, redis)
    assert_accounted(settings, rows=1)
    assert [version for version, _ in engine.syncs][:4] == [0, 1, 2, 3]
    assert {line["trained_tokens"] for line in lines(settings, "metrics")} == {0}
