"""vLLM as people deploy it. Starting a server takes half a minute, so each one covers several faults."""

import asyncio
import json
import shutil
import signal
from collections import Counter
from pathlib import Path
from urllib.error import HTTPError

import anyio
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from buffer.errors import ConfigError
from buffer.waiting import keep_trying
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine, preflight
from rollout.errors import EngineTaken, WrongWeights
from rollout.model.weights.files import INDEX, WEIGHTS
from tests.support import tiny
from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, on_vllm, run_here, tiny_settings
from tests.support.servers import NO_COMPILING, ROOT, VllmServer, wait_until
from tests.support.tasks import ROWS
from trainer.audit import audit

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("vllm"), pytest.mark.timeout(600)]

KEY = "sk-not-for-logs"
AUDITED = {
    "run.audit": True,
    f"{ASYNC}.max_staleness_steps": 2,
    f"{ASYNC}.pace": False,
    "trainer.steps": 10,
    "env.args.pause": 0.2,
}


def assert_fresh(settings):
    assert_accounted(settings, ROWS)
    result = audit(Path(settings["run.dir"]))
    assert result["fresh"]["tokens"] and result["fresh"]["max_gap"] < 1e-4


@pytest.fixture(scope="module")
def guarded(model, tmp_path_factory):
    """It wants an API key, has prefix caching off, and is in dev mode so that a test can pause it.

    Its model also has files in Mistral's own format, as Mistral's do. It could not start from those.
    """
    folder = shutil.copytree(model, tmp_path_factory.mktemp("mistral") / "model")
    (folder / "params.json").write_text("{}")
    save_file({"norm.weight": np.zeros(1)}, folder / "consolidated.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(folder / WEIGHTS), WEIGHTS)}
    (folder / INDEX).write_text(json.dumps(index))
    flags = ["--api-key", KEY, "--no-enable-prefix-caching"]
    server = VllmServer(folder, folder.parent, *flags, VLLM_SERVER_DEV_MODE="1", **NO_COMPILING)
    try:
        yield server.ready()
    finally:
        server.stop()


async def test_workers_on_one_server_apply_each_update_once(model, tmp_path, redis, vllm):
    settings = tiny_settings(model, tmp_path, AUDITED)
    engines = await run_here(settings, redis, on_vllm(vllm), workers=3)
    assert set(Counter(version for engine in engines for version in engine.loads).values()) == {1}
    assert len({line["worker"] for line in lines(settings, "ledger")}) == 3
    assert_fresh(settings)


def test_no_route_that_controls_the_server_is_open_without_a_key(vllm):
    for path in ("/pause", "/resume", "/collective_rpc", "/reset_prefix_cache", "/update_weight_version"):
        with pytest.raises(HTTPError, match="404"):
            vllm.http("POST", path)
    paths = json.loads(vllm.http("GET", "/openapi.json"))["paths"]
    keyless = {
        path
        for path, methods in paths.items()
        if methods.keys() - {"get"} and not path.startswith(("/v1", "/v2", "/inference", "/cohere"))
    }
    manual = (ROOT / "docs/deployment.md").read_text()
    assert keyless and not [path for path in keyless if f"`{path}`" not in manual]


async def test_a_server_that_serves_another_live_run_is_refused(model, tmp_path, redis, vllm):
    other = VllmEngine(vllm.url, ServerUser("other", "their-run", "w", 60))
    # An earlier test's run holds the server until its lease ends.
    version = (await keep_trying(other.status, 30, on=EngineTaken)).version
    try:
        with pytest.raises(EngineTaken, match="serves the live run 'their-run'"):
            await run_here(tiny_settings(model, tmp_path, {"redis.lease_s": 1}), redis, on_vllm(vllm))
        assert (await other.status()).version == version
    finally:
        await other.close()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"hidden_size": 128}, ConfigError, "holds a different model: its hidden_size is 64"),
        (
            {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
            WrongWeights,
            "probe.*different model",
        ),
    ],
    ids=["other shapes", "the same shapes"],
)
async def test_a_server_holding_a_different_model_is_caught(tmp_path, redis, vllm, changes, error, message):
    other = tiny.save_model(tmp_path / "other", seed=5, **changes)
    with pytest.raises(error, match=message):
        await run_here(tiny_settings(other, tmp_path), redis, on_vllm(vllm))
    assert not redis.entries("run", "groups")
    assert not (await preflight(vllm.url, 0)).paused


async def test_a_server_left_paused_is_repaired(model, tmp_path, redis, guarded, caplog, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    settings = tiny_settings(model, tmp_path, {"run.audit": True, "redis.lease_s": 3, "env.args.pause": 2})
    running = asyncio.ensure_future(run_here(settings, redis, on_vllm(guarded)))
    while not (lines(settings, "metrics") or running.done()):
        await anyio.sleep(0.05)
    await anyio.sleep(1)
    await anyio.to_thread.run_sync(guarded.http, "POST", "/pause?mode=keep&clear_cache=false")
    await running
    assert "Repairing it" in caplog.text
    assert_fresh(settings)
    assert guarded.process.output.count("warning: VLLM_SERVER_DEV_MODE is set") == 1


def test_an_api_key_works_unseen_and_the_salt_is_harmless_without_caching(model, tmp_path, start, guarded):
    settings = tiny_settings(model, tmp_path, AUDITED | {"engine.urls": [guarded.url]})
    assert "did not accept the API key" in start(
        "trainer.main", *as_arguments(settings), VLLM_API_KEY="no"
    ).wait(2)
    start("trainer.main", *as_arguments(settings), VLLM_API_KEY=KEY).wait()
    assert_fresh(settings)
    assert {line["cached_tokens"] for line in lines(settings, "metrics")} == {0}
    assert all(line["salt"] != "none" for line in lines(settings, "ledger"))
    files = [guarded.process.log, *(path for path in tmp_path.rglob("*") if path.is_file())]
    assert not [path for path in files if KEY.encode() in path.read_bytes()]


def test_one_of_two_servers_is_killed_and_comes_back_with_base_weights(
    model, tmp_path, redis, start, vllm, guarded
):
    changes = {
        "redis.url": redis.url,
        "redis.lease_s": 4,
        "trainer.steps": 10**4,
        "engine.urls": [vllm.url, guarded.url],
    }
    settings = tiny_settings(model, tmp_path, AUDITED | changes | {"env.args.pause": 1.5, "trainer.lr": 3e-4})
    trainer = start("trainer.main", *as_arguments(settings), VLLM_API_KEY=KEY)

    def trained_since(line):
        assert trainer.running, trainer.output
        return Counter(entry["worker"].partition(".")[2][0] for entry in lines(settings, "ledger")[line:])

    wait_until(lambda: len(trained_since(0)) == 2, 200, "groups from both servers")
    vllm.stop()
    killed_at = len(lines(settings, "ledger"))
    wait_until(lambda: trained_since(killed_at)["1"] > 12, what="the other server to carry the run")
    back_at = len(lines(settings, "ledger"))
    vllm.launch()
    vllm.ready()
    wait_until(lambda: trained_since(back_at)["0"] > 2, 200, "groups from the restarted server")
    trainer.signal(signal.SIGINT)
    trainer.wait()
    settings["trainer.steps"] = len(lines(settings, "metrics")) + 4
    start("trainer.main", *as_arguments(settings), VLLM_API_KEY=KEY).wait()
    assert_fresh(settings)
    assert {line["outcome"] for line in lines(settings, "ledger")} == {"trained"}
