"""What `rollout.vllm_server` would start, on either build, and what another Python is given. No vLLM runs."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from buffer.errors import ConfigError
from rollout import vllm_server
from rollout.variables import PACKAGES
from tests.support.servers import ROOT


def launch(flags="", cpu=False, **inherited):
    command, environment = vllm_server.vllm_command("a/b", flags.split(), inherited, cpu=cpu)
    return " ".join(command), environment


@pytest.fixture
def warnings(monkeypatch):
    found = []
    monkeypatch.setattr(vllm_server.log, "warning", found.append)
    return found


def test_dev_mode_is_on_only_if_the_user_sets_it_and_then_warns_once(warnings):
    assert "VLLM_SERVER_DEV_MODE" not in launch()[1]
    launch(VLLM_SERVER_DEV_MODE="0")
    assert not warnings
    assert launch(VLLM_SERVER_DEV_MODE="1")[1]["VLLM_SERVER_DEV_MODE"] == "1"
    assert len(warnings) == 1 and "without an API key" in warnings[0]


def test_a_gpu_build_leaves_room_for_a_reload():
    assert "--gpu-memory-utilization 0.85" in launch("--kv-cache-dtype fp8 -dp 1")[0]
    assert "--gpu-memory-utilization" not in launch(cpu=True)[0]


@pytest.mark.parametrize(
    "flags",
    [
        "--gpu-memory-utilization 0.4",
        "--gpu_memory_utilization=0.4",
        "--device-memory-utilization 0.4",
        "--kv-cache-memory 4G",
        "--kv_cache_memory_bytes=4G",
        "--num-gpu-blocks-override 64",
    ],
)
def test_the_users_own_size_for_the_cache_wins(flags):
    command, _ = launch(flags)
    assert command.endswith(flags) and "0.85" not in command


def test_a_config_file_wins_over_our_flags_and_loses_to_the_command_line(tmp_path):
    (file := tmp_path / "flags.yaml").write_text(
        "gpu_memory_utilization: 0.4\nload-format: auto\ndtype: float32\nheadless: false\nmiddleware: a.B"
    )
    command, environment = launch(f"--config {file}")
    assert "--gpu-memory-utilization" not in command and "--load-format" not in command
    assert "--config-format hf" in command and "vllm.control.Routes" in command
    assert "TRITON_F32_DEFAULT" in environment
    assert "TRITON_F32_DEFAULT" not in launch(f"--dtype bfloat16 --config {file}")[1]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("headless: true", "--config {}", "--headless has no effect"),
        ("port: 1", "--config={}", "two words"),
        ("port: 1", "--config", "two words"),
        ("port: 1", "--config {}.missing", "Cannot read --config"),
        ("port: [", "--config {}", "Cannot read --config"),
        ("", "--config {}", "name: value"),
    ],
)
def test_a_config_file_that_would_not_take_effect_is_refused(tmp_path, text, flags, message):
    (file := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        launch(flags.format(file))


def test_float32_on_a_gpu_multiplies_in_full_precision():
    assert launch("--dtype=float")[1]["TRITON_F32_DEFAULT"] == "ieee"
    assert launch("--dtype float32", TRITON_F32_DEFAULT="tf32x3")[1]["TRITON_F32_DEFAULT"] == "tf32x3"
    assert "TRITON_F32_DEFAULT" not in launch("--dtype float32 --dtype bfloat16")[1]


def test_lora_in_float32_is_refused_on_a_gpu_only():
    with pytest.raises(
        ConfigError, match="Set model.dtype = bfloat16.* without bfloat16, use the embedded engine"
    ):
        launch("--dtype float32 --enable_lora --max-lora-rank 8")
    launch("--dtype float32 --enable-lora", cpu=True)
    launch("--dtype bfloat16 --enable-lora")
    launch("--dtype float32 --enable-lora --no-enable-lora")


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("--api_server_count=4", "--api-server-count"),
        ("-asc 0", "--api-server-count"),
        ("--headless --port 1", "--headless"),
        ("--grpc", "--grpc"),
        ("-dpm", "--data-parallel-multi-port-external-lb"),
    ],
)
def test_a_flag_that_would_be_ignored_is_refused_by_name(flags, name):
    with pytest.raises(ConfigError, match=f"^{name} has no effect"):
        launch(flags)


@pytest.mark.parametrize("flags", ["--gpu-memory 0.4", "--headl", "--dty=float32"])
def test_a_flag_that_we_act_on_must_be_written_in_full(flags):
    with pytest.raises(ConfigError, match="in full, as in --"):
        launch(flags)


def test_asking_for_the_one_api_server_that_there_is_works():
    assert launch("--api-server-count 1")[0].endswith("--api-server-count 1")


def test_a_second_model_is_refused(start):
    assert "'c/d' is not one" in start("rollout.vllm_server", "a/b", "c/d").wait(code=2)


@pytest.mark.parametrize(
    ("version", "allowed"), [("0.33.0+cu130", True), ("0.34.0", False), ("0.31.0", False)]
)
def test_only_a_listed_version_of_vllm_is_started(start, tmp_path, version, allowed):
    """The installed package is a stand-in, whose server only says that it has started."""
    entry = tmp_path / f"{vllm_server.ENTRY.replace('.', '/')}.py"
    entry.parent.mkdir(parents=True)
    entry.write_text("import os; print('started, for', os.environ['VLLM_MAX_STOP_STRINGS'], 'stop strings')")
    (tmp_path / "vllm/__init__.py").touch()
    (record := tmp_path / f"vllm-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    output = start("rollout.vllm_server", "a/b").wait(code=0 if allowed else 2)
    if allowed:
        assert "started, for 1024 stop strings" in output
    else:
        assert f"has vLLM {version}" in output and "-m pip install vllm==0.32.0" in output


ASK_A_CHILD = """
import os, subprocess, sys
from rollout.variables import python_path
assert python_path(same_python=True) == ""
child = '''
import importlib.util, rollout.engines.vllm.control, rollout.variables as console
print(console.__file__, importlib.util.find_spec("neighbour"), console.python_path(same_python=True))
'''
subprocess.run([sys.executable, "-c", child], env={"PYTHONPATH": python_path()}, check=True)
"""


def test_installed_from_a_wheel_another_python_gets_our_packages_and_none_beside_them(tmp_path):
    site = tmp_path / "site-packages"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, site / package)
    (site / "saltstream-0.1.0.dist-info").mkdir()
    (site / "neighbour.py").touch()
    code = f"import sys; sys.path.insert(0, {str(site)!r}){ASK_A_CHILD}"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env={}, text=True)
    console, neighbour, grandchilds_path = output.split()
    links = Path(console).parents[1]
    assert neighbour == "None" and set(grandchilds_path.split(":")) == {str(links)}
    assert not links.exists() and (site / "rollout/variables.py").exists()


def test_the_pins_the_image_and_the_tested_build_name_one_release_within_our_ranges():
    pins = dict(re.findall(r"(?m)^([\w-]+)==(\S+)", (ROOT / "constraints-vllm.txt").read_text()))
    assert f"FROM vllm/vllm-openai:v{pins['vllm']} " in (ROOT / "Dockerfile").read_text()
    assert f"\nVERSION={pins['vllm']}\n" in (ROOT / "scripts/setup-vllm.sh").read_text()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = map(Requirement, project["dependencies"] + project["optional-dependencies"]["vllm"])
    ranges = {requirement.name: requirement.specifier for requirement in wanted}
    assert all(version in ranges[name] for name, version in pins.items())
    assert pins["vllm"] in vllm_server.VERSIONS
    releases = [f"0.{minor}.0" for minor in range(100)]
    assert tuple(ranges["vllm"].filter(releases)) == vllm_server.VERSIONS
