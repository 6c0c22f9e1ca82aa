"""`engine.devices`: the trainer starts and supervises vLLM itself."""

import anyio
import psutil
import pytest

from buffer.errors import ConfigError
from tests.support.runs import as_arguments, assert_accounted, lines, tiny_settings
from tests.support.servers import VLLM_PYTHON, wait_until
from tests.support.tasks import ROWS
from trainer.config import build
from trainer.run import run
from trainer.servers import physical, server_command


def test_a_server_gets_the_runs_model_and_a_rank_for_each_of_its_devices():
    settings = {"model.name": "a/b", "model.dtype": "bfloat16", "generator.max_context_tokens": 99}
    config = build(
        settings | {"engine.devices": [1, "2,3"], "trainer.lora.rank": 24, "engine.vllm_args": ["--x"]}
    )
    assert config.generator.workers == 2
    assert " ".join(server_command(config, "2,3", 8123)[1:]) == (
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
        ('[ "$1" = -c ] || { echo "error: out of memory"; exit 1; }', "stopped: out of memory"),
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


@pytest.mark.vllm
@pytest.mark.timeout(600)
def test_one_command_runs_vllm_restarts_it_and_takes_it_down(model, tmp_path, start):
    changes = {"engine.devices": ["cpu"], "engine.vllm_python": str(VLLM_PYTHON), "trainer.lora.rank": 4}
    settings = tiny_settings(model, tmp_path, changes | {"trainer.steps": 12})
    trainer = start("trainer.main", *as_arguments(settings), VLLM_CPU_KVCACHE_SPACE="1")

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
    wait_until(lambda: not [p for p in family if p.is_running() and p.status() != "zombie"], 15)
