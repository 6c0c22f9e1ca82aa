"""The vLLM servers that the trainer starts on `engine.devices`, and restarts within a limit."""

import logging
import os
import subprocess
import sys

import anyio

from buffer.errors import ConfigError, SaltstreamError
from buffer.waiting import Reminder
from rollout.engines.vllm import preflight
from rollout.engines.vllm_api import lora_flags
from rollout.errors import NoAnswer, NotServing
from rollout.vllm_server import launch
from trainer.children import Child, Restarts, free_port, python_environment
from trainer.folder import RunFolder
from trainer.settings import Config

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


def physical(devices: str) -> str:
    """Numbers count among the GPUs that the trainer itself may use."""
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
        flags = server_command(config, str(devices), 0)[4:]
        launch(config.model.name, flags, {}, cpu=devices == "cpu")  # refuses flags that would not work
    python = config.engine.vllm_python or sys.executable
    code = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    try:
        subprocess.run([python, "-c", code], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        raise ConfigError(
            f"engine.devices needs vLLM, and {python} has none. Install it, or set engine.vllm_python."
        ) from None


def server_command(config: Config, devices: str, port: int, share: float | None = None) -> list[str]:
    command = [config.engine.vllm_python or sys.executable, "-m", "rollout.vllm_server", config.model.name]
    command += [
        "--dtype",
        str(config.model.dtype),
        "--max-model-len",
        str(config.generator.max_context_tokens),
    ]
    command += ["--tensor-parallel-size", str(len(devices.split(",")))]
    command += lora_flags(config.trainer.lora.rank) if config.trainer.lora.rank else []
    command += ["--gpu-memory-utilization", f"{share:.3f}"] if share else []
    return [*command, *config.engine.vllm_args, "--host", "127.0.0.1", "--port", str(port)]


class OwnServer:
    """It keeps its URL across restarts, so its workers only see an outage."""

    def __init__(
        self, config: Config, folder: RunFolder, index: int, threads: int, share: float | None = None
    ) -> None:
        devices, port = str(config.engine.devices[index]), free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.started = anyio.Event()
        self._config = config
        self._folder = folder
        self._name = f"The vLLM server on {devices}"
        self._log = folder.path / "logs" / f"vllm-{index}.log"
        self._command = server_command(config, devices, port, share)
        self._environment = python_environment(threads) | {"CUDA_VISIBLE_DEVICES": physical(devices)}

    async def keep_running(self, restarts: Restarts) -> None:
        while True:
            with self._folder.writing(self._log):
                child = Child(self._command, self._log, self._environment)
            try:
                await self._watch(child)
            finally:
                await child.stop()
            words = f"{self._name} ({self._log}) stopped: {child.last_words()}"
            if not self.started.is_set():
                raise ConfigError(f"{words}\nCheck engine.devices, engine.vllm_args and engine.vllm_python.")
            if not restarts.allow():
                raise SaltstreamError(words)
            log.warning(f"{words}\nStarting it again")

    async def _watch(self, child: Child) -> None:
        """Until it exits, or has answered once and then been silent for `engine.timeout_s`.

        vLLM can close its port after a crash and never exit, so failing outright gets only `redis.lease_s`.
        """
        remind, patience = Reminder(delay=POLL_SECONDS), self._config.engine.timeout_s
        with anyio.CancelScope() as silence:
            while child.exit_code is None:
                try:
                    await preflight(self.url, 0)
                    self.started.set()
                    silence.deadline = anyio.current_time() + patience + POLL_SECONDS
                except NotServing:
                    if silence.deadline < float("inf"):
                        soon = anyio.current_time() + self._config.redis.lease_s
                        silence.deadline = min(silence.deadline, soon)
                except NoAnswer:
                    pass
                if silence.deadline == float("inf"):
                    remind(f"{self._name} is starting. See {self._log}")
                await anyio.sleep(POLL_SECONDS)
