"""docker-compose.yml, as the real `docker compose config` reads it. No container is started."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.runs import assert_accounted, lines, tiny_settings
from tests.support.servers import ROOT, Process, free_port, wait_until
from tests.support.services import PROGRAMS
from tests.support.tasks import ROWS
from trainer.config.parse import build
from trainer.run_folder.config_files import to_toml

pytestmark = pytest.mark.services


def compose_config(*flags, **variables):
    command = [PROGRAMS / "docker-compose", "--env-file", os.devnull, *flags, "config", "--format", "json"]
    return subprocess.run(
        command, cwd=ROOT, env={"PATH": os.defpath} | variables, capture_output=True, text=True
    )


def services(*flags, **variables):
    result = compose_config(*flags, REDIS_PASSWORD="hunter2", **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def test_it_refuses_to_start_without_a_password():
    result = compose_config()
    assert result.returncode and "Set REDIS_PASSWORD" in result.stderr


def test_every_service_is_watched_and_only_redis_is_published_on_loopback():
    assert services().keys() == {"redis", "trainer", "worker"}
    everything = services("--profile", "gpu")
    assert everything.keys() - services().keys() == {"vllm", "trainer-gpu", "worker-gpu"}
    stages = re.findall(r"^FROM (\S+) AS (\w+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    bases = {target: image for image, target in stages}
    for name, service in everything.items():
        assert service["healthcheck"]["test"] and service["restart"] and service["volumes"]
        assert [port["host_ip"] for port in service.get("ports", [])] == ["127.0.0.1"] * (name == "redis")
        assert "container_name" not in service  # which would rule out --scale
        if name != "redis":
            assert bases[service["build"]["target"]].startswith("vllm/vllm-openai") == ("profiles" in service)


def test_keys_reach_only_the_services_that_need_them_and_no_service_can_read_the_env_file():
    everything = services("--profile", "gpu", WANDB_API_KEY="tracker", AWS_SECRET_ACCESS_KEY="store")

    def given(variable):
        return {name for name, service in everything.items() if service["environment"].get(variable)}

    assert given("WANDB_API_KEY") == {"trainer", "trainer-gpu"}
    assert given("AWS_SECRET_ACCESS_KEY") == everything.keys() - {"redis"}
    mounts = [volume for service in everything.values() for volume in service["volumes"]]
    folders = {volume["source"] for volume in mounts if volume["type"] == "bind"}
    assert folders and not any(ROOT.is_relative_to(folder) for folder in folders)
    config = everything["trainer"]["command"][3]
    assert (ROOT / config.removeprefix("/src/")).is_file()  # the image has the checkout in /src


def test_the_services_own_commands_complete_a_run_and_pass_their_health_checks(model, tmp_path):
    settings = tiny_settings(model, tmp_path, {"trainer.steps": 40, "env.args.pause": 0.2})
    (tmp_path / "tiny.toml").write_text(to_toml(build(settings)))
    found, port, started = services(CONFIG="tiny.toml", RUN="run"), free_port(), []
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"

    def local(text):
        """The volume becomes a folder, and the service's name an address."""
        return (
            text.replace("/runs/", f"{tmp_path}/")
            .replace("redis:6379", f"127.0.0.1:{port}")
            .replace("$$", "$")
        )

    def launch(name, command):
        environment = {k: local(v) for k, v in found[name]["environment"].items() if v} | {"PATH": path}
        started.append(Process(map(local, command), tmp_path / f"{len(started)}.log", **environment))
        return started[-1]

    def healthy(name):
        command = found[name]["healthcheck"]["test"][1].replace("redis-cli", f"redis-cli -p {port}")
        return launch(name, ["sh", "-c", command]).popen.wait() == 0

    try:
        assert not healthy("redis")
        launch("redis", [*found["redis"]["command"], "--port", str(port), "--bind", "127.0.0.1"])
        wait_until(lambda: healthy("redis"))
        assert not healthy("trainer") and not healthy("worker")
        run = [launch(name, found[name]["command"]) for name in ("trainer", "worker", "worker")]
        wait_until(lambda: lines(settings, "metrics") or not run[0].running)
        assert healthy("trainer") and healthy("worker")
        for process in run:
            process.wait()
        assert not healthy("trainer") and not healthy("worker")
    finally:
        for process in started:
            process.kill()
    assert_accounted(settings, ROWS)
    assert len({line["worker"] for line in lines(settings, "ledger")}) == 2
    assert list(tmp_path.glob("appendonly*"))
