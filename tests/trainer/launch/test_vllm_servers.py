"""`engine.devices`: the trainer starts and supervises vLLM itself."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import anyio
import psutil
import pytest

from buffer.errors import ConfigError, SaltstreamError
from tests.support.runs import as_arguments, assert_accounted, lines, tiny_settings
from tests.support.servers import NO_COMPILING, VLLM_PYTHON, alive, wait_until
from tests.support.tasks import ROWS
from trainer.config.parse import build
from trainer.launch.placement import EnginePlace
from trainer.launch.run import check, run
from trainer.launch.supervisor import Restarts, supervise
from trainer.launch.vllm_servers import VllmServer, physical, server_command


def test_a_server_gets_the_runs_model_and_a_rank_for_each_of_its_devices():
    settings = {"model.name": "a/b", "model.dtype": "bfloat16", "generator.max_context_tokens": 99}
    config = build(
        settings | {"engine.devices": [1, "2,3"], "trainer.lora.rank": 24, "engine.vllm_args": ["--x"]}
    )
    assert config.generator.workers == 2
    assert " ".join(server_command(config, EnginePlace("2,3"), 8123)[1:]) == (
        "-m rollout.vllm_server a/b --dtype bfloat16 --max-model-len 99 --tensor-parallel-size 2 "
        "--enable-lora --max-lora-rank 32 --x --host 127.0.0.1 --port 8123"
    )


def test_devices_count_among_those_that_the_trainer_may_use(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [physical(devices) for devices in ("1", "2,3", "cpu", "GPU-ab")] == ["5", "6,7", "", "GPU-ab"]
    with pytest.raises(ConfigError, match="allows 4 GPUs"):
        physical("4")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 1", "needs vLLM"),
        (
            """[ "$1" = -c ] || { echo '["out of memory", false]' >$SALTSTREAM_ERROR_FILE; exit 1; }""",
            "stopped: out of memory",
        ),
    ],
)
async def test_a_server_that_cannot_start_ends_the_run_with_its_error(
    model, tmp_path, redis, script, message
):
    (python := tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    changes = {"engine.devices": ["cpu"], "engine.vllm_python": str(python), "redis.url": redis.url}
    with pytest.raises(ConfigError, match=message):
        await anyio.to_thread.run_sync(run, build(tiny_settings(model, tmp_path, changes)))


def test_a_flag_that_vllm_would_ignore_is_refused_before_anything_starts(model, tmp_path):
    changes = {"engine.devices": ["cpu"], "engine.vllm_args": ["--headless"]}
    with pytest.raises(ConfigError, match="--headless has no effect"):
        check(build(tiny_settings(model, tmp_path, changes)))


ANSWERS_ONCE = """
import http.server, sys, time
class Status(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"status": {"id": "", "label": "", "dtype": "", "max_context": 9, "progress": 0},')
        self.wfile.write(b'"missing_flags": [], "max_logprobs": 0, "vocabulary": 9, "urgent_first": true}')
with http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Status) as server:
    server.handle_request()
time.sleep(3600)
"""


async def test_a_server_that_closes_its_port_and_lingers_is_not_given_the_engine_timeout(tmp_path):
    (python := tmp_path / "python").write_text(f"#!{sys.executable}{ANSWERS_ONCE}")
    python.chmod(0o755)
    engine = {"devices": ["cpu"], "vllm_python": str(python), "timeout_s": 3600}
    config = build({"model.name": "a/b", "redis.lease_s": 1, "engine": engine})
    folder = SimpleNamespace(path=tmp_path, writing=nullcontext)
    with anyio.fail_after(60), pytest.raises(SaltstreamError, match="stopped") as raised:
        await supervise(
            VllmServer(config, tmp_path, 0, EnginePlace("cpu"), 1, Restarts(0, lambda: 0)), folder
        )
    assert not isinstance(raised.value, ConfigError)  # it did start


@pytest.mark.vllm
@pytest.mark.timeout(600)
def test_one_command_runs_vllm_restarts_it_and_takes_it_down(model, tmp_path, start):
    changes = {"engine.devices": ["cpu"], "engine.vllm_python": str(VLLM_PYTHON), "trainer.lora.rank": 4}
    settings = tiny_settings(model, tmp_path, changes | {"trainer.steps": 12})
    # This server keeps vLLM's default for a CPU, which is a separate process for the model.
    environment = NO_COMPILING | {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    trainer = start("trainer.main", *as_arguments(settings), **environment)

    def servers():
        children = psutil.Process(trainer.popen.pid).children()
        return [child for child in children if "--enable-lora" in child.cmdline()]

    wait_until(lambda: len(lines(settings, "metrics")) >= 2 or not trainer.running, 280)
    (first,) = servers()
    family = first.children(recursive=True)
    first.kill()
    wait_until(lambda: "Starting it again" in trainer.output and servers())
    family += servers()
    trainer.wait(seconds=280)
    assert_accounted(settings, ROWS)
    wait_until(lambda: not alive([p.pid for p in family]), 15)
