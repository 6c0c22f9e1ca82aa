"""The vLLM servers that the trainer starts on `engine.devices`, and restarts within a limit."""

import json
import logging
import math
import os
import subprocess
import sys
from pathlib import Path

import anyio

from buffer.errors import ConfigError, SaltstreamError
from buffer.waiting import Reminder
from rollout.engines.vllm.api import lora_flags
from rollout.engines.vllm.client import preflight
from rollout.errors import NoAnswer, NotServing
from rollout.vllm_server import vllm_command
from trainer.launch.placement import EnginePlace
from trainer.launch.supervisor import GRACE_SECONDS, Exit, Restarts, Service, free_port, python_environment
from trainer.run_folder.layout import LOGS
from trainer.settings import Config

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
# A server's processes are all on one host. By default they would talk through its public address.
_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def physical(devices: str) -> str:
    """A child's CUDA_VISIBLE_DEVICES. If the trainer's own is "4,5,6", then the devices "1,2" become "5,6"."""
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    if devices == "cpu" or inherited is None:
        return "" if devices == "cpu" else devices
    allowed = [name.strip() for name in inherited.split(",") if name.strip()]
    try:
        return ",".join(allowed[int(name)] if name.isdecimal() else name for name in devices.split(","))
    except IndexError:
        raise ConfigError(
            f"engine.devices has {devices}, and CUDA_VISIBLE_DEVICES allows {len(allowed)} GPUs. Count them from 0."
        ) from None


def check_servers(config: Config) -> None:
    for devices in config.engine.devices:
        physical(str(devices))
        flags = server_command(config, EnginePlace(str(devices)), 0)[4:]
        # Building the command refuses any flags that would not work.
        vllm_command(config.model.name, flags, {}, cpu=devices == "cpu")
    python = config.engine.vllm_python or sys.executable
    code = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    try:
        subprocess.run([python, "-c", code], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        raise ConfigError(
            f"engine.devices needs vLLM, and {python} has none. Install it, or set engine.vllm_python."
        ) from None


def server_command(config: Config, place: EnginePlace, port: int) -> list[str]:
    command = [config.engine.vllm_python or sys.executable, "-m", "rollout.vllm_server", config.model.name]
    command += ["--dtype", str(config.model.dtype)]
    command += ["--max-model-len", str(config.generator.max_context_tokens)]
    command += ["--tensor-parallel-size", str(len(place.devices.split(",")))]
    command += lora_flags(config.trainer.lora.rank) if config.trainer.lora.rank else []
    command += ["--gpu-memory-utilization", f"{place.share:.3f}"] if place.share else []
    # Left to itself, vLLM would measure the GPU's use, which a trainer beside it changes all the time.
    command += ["--kv-cache-memory-bytes", str(place.cache_bytes)] if place.cache_bytes else []
    command += ["--enable-sleep-mode"] if place.takes_turns else []
    if (image_kwargs := config.generator.image_kwargs) is not None:
        command += ["--mm-processor-kwargs", json.dumps(image_kwargs)]
    return [*command, *config.engine.vllm_args, "--host", "127.0.0.1", "--port", str(port)]


class VllmServer(Service):
    """A server keeps its URL across restarts, so that to its workers a restart is only an outage."""

    frozen_grace = GRACE_SECONDS

    def __init__(
        self, config: Config, run_dir: Path, index: int, place: EnginePlace, threads: int, restarts: Restarts
    ) -> None:
        port = free_port()
        self.name = f"The vLLM server on {place.devices}"
        self.place = place
        self.command = server_command(config, place, port)
        self.log = run_dir / LOGS / f"vllm-{index}.log"
        self.environment = python_environment(threads) | {"CUDA_VISIBLE_DEVICES": physical(place.devices)}
        self.environment = self.environment | (_ON_LOOPBACK if sys.platform == "linux" else {})
        self.url = f"http://127.0.0.1:{port}"
        self.started = anyio.Event()  # it has answered once
        self._config = config
        self._restarts = restarts

    async def until_frozen(self) -> None:
        """A server may take any time to start. After that, it is frozen if it is silent for `engine.timeout_s`.

        A server that refuses connections gets only `redis.lease_s`, because vLLM can close its port after a crash
        and then never exit.
        """
        remind = Reminder(delay=POLL_SECONDS)
        with anyio.CancelScope() as silence:
            while True:
                try:
                    await preflight(self.url, 0)
                    self.started.set()
                    silence.deadline = anyio.current_time() + self._config.engine.timeout_s + POLL_SECONDS
                except NoAnswer as error:
                    if silence.deadline == math.inf:
                        remind(f"{self.name} is starting. See {self.log}")
                    elif isinstance(error, NotServing):
                        after_lease = anyio.current_time() + self._config.redis.lease_s
                        silence.deadline = min(silence.deadline, after_lease)
                await anyio.sleep(POLL_SECONDS)

    def should_restart(self, ended: Exit) -> bool:
        message = f"{self.name} ({self.log}) stopped: {ended.reason}"
        if not self.started.is_set():
            raise ConfigError(f"{message}\nCheck engine.devices, engine.vllm_args and engine.vllm_python.")
        if not self._restarts.allow():
            raise SaltstreamError(message)
        log.warning(f"{message}\nStarting it again")
        return True
