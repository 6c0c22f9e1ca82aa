"""The vLLM servers that the trainer starts on `engine.devices`, and restarts within a limit."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress

import anyio

from buffer.errors import ConfigError, SaltstreamError
from buffer.waiting import Reminder
from rollout.engines.vllm import preflight
from rollout.engines.vllm_api import lora_flags
from trainer.children import Child, free_port, python_environment
from trainer.folder import RunFolder
from trainer.settings import Config

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0


def server_command(config: Config, devices: str, port: int) -> list[str]:
    command = [config.engine.vllm_python or sys.executable, "-m", "rollout.vllm_server", config.model.name]
    command += [
        "--dtype",
        str(config.model.dtype),
        "--max-model-len",
        str(config.generator.max_context_tokens),
    ]
    command += ["--tensor-parallel-size", str(len(devices.split(",")))]
    command += lora_flags(config.trainer.lora.rank) if config.trainer.lora.rank else []
    return [*command, *config.engine.vllm_args, "--host", "127.0.0.1", "--port", str(port)]


class OwnServer:
    """It keeps its URL across restarts, so its workers only see an outage."""

    def __init__(self, config: Config, folder: RunFolder, index: int, threads: int) -> None:
        devices, port = str(config.engine.devices[index]), free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.started = anyio.Event()
        self._config = config
        self._folder = folder
        self._name = f"The vLLM server on {devices}"
        self._log = folder.path / "logs" / f"vllm-{index}.log"
        self._command = server_command(config, devices, port)
        self._environment = python_environment(threads) | {
            "CUDA_VISIBLE_DEVICES": "" if devices == "cpu" else devices
        }

    async def keep_running(self, current_step: Callable[[], int]) -> None:
        restarts, step = 0, current_step()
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
            restarts, step = restarts + 1 if step == current_step() else 1, current_step()
            if restarts > self._config.generator.max_restarts:
                raise SaltstreamError(words)
            log.warning(f"{words}\nStarting it again")

    async def _watch(self, child: Child) -> None:
        """Until it exits, or has answered once and then been silent for `engine.timeout_s`."""
        remind, patience = Reminder(delay=POLL_SECONDS), self._config.engine.timeout_s
        with anyio.CancelScope() as silence:
            while child.exit_code is None:
                with suppress(ConfigError):
                    await preflight(self.url, 0)
                    self.started.set()
                    silence.deadline = anyio.current_time() + patience + POLL_SECONDS
                if silence.deadline == float("inf"):
                    remind(f"{self._name} is starting. See {self._log}")
                await anyio.sleep(POLL_SECONDS)
