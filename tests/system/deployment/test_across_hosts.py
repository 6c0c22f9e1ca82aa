"""Trainer and workers with no folder in common: weights go through a store."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.runs import (
    ASYNC,
    Recorded,
    as_arguments,
    assert_accounted,
    lines,
    on_vllm,
    run_here,
    tiny_settings,
)
from tests.support.servers import Process, RedisServer, free_port, wait_until
from tests.support.services import S3Server, self_signed
from tests.support.tasks import ROWS
from trainer.run_folder.versions import is_whole


@pytest.fixture
def s3(tmp_path):
    server = S3Server(tmp_path)
    try:
        yield server.ready()
    finally:
        server.process.kill()


def blind_to(folder):
    """A prefix for a command that then sees `folder` empty, where the system allows that."""
    prefix = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(folder)]
    works = sys.platform == "linux" and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []


async def test_engines_follow_patches_from_a_folder_url_across_a_resume(
    model, tmp_path, redis, server, caplog
):
    changes = {
        "weights.url": str(tmp_path / "store"),
        "weights.full_every": 3,
        "trainer.lr": 1e-6,
        "model.dtype": "bfloat16",
    }
    settings = tiny_settings(model, tmp_path, changes | {"trainer.steps": 8})
    engines = on_vllm(server) if server else Recorded
    await run_here(settings | {"trainer.steps": 3}, redis, engines)
    await run_here(settings, redis, engines)
    assert_accounted(settings, ROWS)
    assert "repaired" not in caplog.text
    kept = sorted(tmp_path.glob("store/*/v*"))
    assert [(path.name[:7], is_whole(path)) for path in kept] == [
        ("v000006", True),
        ("v000007", False),
        ("v000008", True),
    ]


@pytest.mark.services
def test_a_run_completes_through_s3_and_a_redis_with_tls_and_a_password(model, tmp_path, start, s3):
    (certificate, key), port = self_signed(tmp_path), free_port()
    tls = [
        "--tls-port",
        port,
        "--tls-cert-file",
        certificate,
        "--tls-key-file",
        key,
        "--tls-auth-clients",
        "no",
    ]
    redis = RedisServer(tmp_path, *tls, "--port", 0, "--requirepass", "hunter2")
    url = f"rediss://default:hunter2@127.0.0.1:{port}?ssl_ca_certs={certificate}"
    environment = s3.environment | {"SALTSTREAM_REDIS_URL": url}
    changes = {
        "weights.url": "s3://weights/a",
        "weights.full_every": 4,
        "generator.workers": 0,
        "trainer.steps": 50,  # long enough for the second worker to start on a slow machine
    }
    settings = tiny_settings(model, tmp_path / "trainer", changes | {f"{ASYNC}.max_staleness_steps": 1})
    settings |= {"model.dtype": "bfloat16", "trainer.lr": 1e-6, "env.args.pause": 0.3}
    workers = []

    def add_worker():
        home = tmp_path / f"worker-{len(workers)}"
        home.mkdir()
        command = [*blind_to(tmp_path / "trainer"), sys.executable, "-m", "rollout.worker", "--run", "run"]
        workers.append(Process(command, home / "log", TMPDIR=str(home), **environment))

    try:
        (tmp_path / "trainer").mkdir()
        trainer = start("trainer.main", *as_arguments(settings), **environment)
        add_worker()
        wait_until(lambda: len(lines(settings, "metrics")) >= 2 or not trainer.running)
        add_worker()
        outputs = [process.wait() for process in (trainer, *workers)]
        refused = start("buffer.status", "--run", "run", "--redis", url.partition("?")[0]).wait(code=2)
    finally:
        for process in (*workers, redis.process):
            process.kill()

    assert_accounted(settings, ROWS)
    assert len({line["worker"] for line in lines(settings, "ledger")}) == 2
    full = Path(settings["run.dir"], "final", "model.safetensors").stat().st_size / 2
    assert max(line["publish_bytes"] for line in lines(settings, "metrics")) < full / 10
    run_id = json.loads(Path(settings["run.dir"], "run.json").read_text())["run_id"]
    assert 2 <= len(s3.files.glob(f"weights/a/{run_id}/v*/manifest.json")) <= 5
    assert "certificate" in refused
    text = "".join([*outputs, refused, Path(settings["run.dir"], "config.toml").read_text()])
    assert "hunter2" not in text and s3.environment["AWS_SECRET_ACCESS_KEY"] not in text


@pytest.mark.services
@pytest.mark.parametrize(
    ("url", "wrong", "message"),
    [("s3://weihgts/a", {}, "bucket"), ("s3://weights/a", {"AWS_SECRET_ACCESS_KEY": "x"}, "denied")],
)
def test_a_wrong_bucket_or_key_is_named_before_training(model, tmp_path, start, s3, url, wrong, message):
    settings = tiny_settings(model, tmp_path, {"weights.url": url})
    output = start("trainer.main", *as_arguments(settings), **s3.environment | wrong).wait(code=2)
    assert url in output and message in output and "Traceback" not in output
