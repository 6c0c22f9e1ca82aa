"""The batch script's process. It starts the trainer and each node of engines as job steps, and requeues the job.

The first nodes train. Rank 0 runs on this node and starts the private Redis, whose URL the other nodes read from the
run folder. So no password is on a command line, or in the environment that Slurm stores.
"""

import logging
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio

from buffer.errors import ConfigError, SaltstreamError
from buffer.waiting import in_background
from trainer.launch.redis_server import REDIS_HOST
from trainer.launch.supervisor import free_port
from trainer.run_folder import checkpoints
from trainer.run_folder.folder import RunFolder
from trainer.run_folder.identity import read_identity
from trainer.run_folder.layout import CONFIG
from trainer.settings import Config

log = logging.getLogger(__name__)

RESTART_SECONDS = 5
ENDING_SECONDS = 15  # for the engines, once the trainer has ended
SAVE_SECONDS = 3600  # torchrun would allow 30. Slurm's own limit comes first


def _slurm(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except subprocess.CalledProcessError as error:
        raise SaltstreamError(f"{' '.join(command)} failed: {error.stderr.strip()}") from None


def _count(variable: str, default: int, most: int = 1024) -> int:
    text = os.environ.get(variable, str(default))
    if not (text.isdecimal() and 1 <= int(text) <= most):
        wanted = f"a number from 1 to {most}" if most > 1 else "1, or ask sbatch for more nodes"
        raise ConfigError(f"{variable} is {text!r}. Give {wanted}.")
    return int(text)


async def _step(nodes: list[str], *command: str, **variables: str) -> int:
    """Run a command once on each of the nodes, with all that the job has there. Returns its exit code."""
    srun = ["srun", f"--nodes={len(nodes)}", f"--ntasks={len(nodes)}", f"--nodelist={','.join(nodes)}"]
    srun += ["--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=1", "--quiet"]
    options = {"stdin": subprocess.DEVNULL, "stdout": None, "stderr": None, "env": os.environ | variables}
    async with await anyio.open_process([*srun, *command], **options) as process:  # type: ignore[arg-type]
        return await process.wait()


class _Status(NamedTuple):
    running: bool
    preempted: bool


class Job:
    def __init__(self, config: Config, settings: list[str]) -> None:
        if "SLURM_JOB_NODELIST" not in os.environ:
            raise ConfigError("This is no Slurm job. Submit one: sbatch recipes/slurm.sh CONFIG.toml")
        nodes = _slurm("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
        if len(nodes) < 2:
            raise ConfigError(
                "The job has one node, and needs one to train and one to generate. Give sbatch --nodes=2."
            )
        training = _count("SALTSTREAM_TRAINER_NODES", len(nodes) // 2, len(nodes) - 1)
        self._trainers, self._engines = nodes[:training], nodes[training:]
        self._ranks = _count("SALTSTREAM_RANKS_PER_NODE", int(os.environ.get("SLURM_GPUS_ON_NODE", 1)))
        if self._ranks * training % config.trainer.context_parallel:
            raise ConfigError(
                f"trainer.context_parallel must divide the number of ranks, which is {self._ranks * training}. Change "
                "it, sbatch's --gpus-per-node, or SALTSTREAM_RANKS_PER_NODE."
            )
        self._config, self._settings, self._run_dir = config, settings, Path(config.run.dir)
        # In an array, one task's own id also names the whole array.
        in_array = (os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
        self._id = "_".join(filter(None, in_array)) or os.environ["SLURM_JOB_ID"]
        self._lost: list[str] = []  # the nodes of engines that were given up on
        self._stopping = False

    async def run(self) -> int:
        log.info(
            f"Training on {', '.join(self._trainers)}, with {self._ranks} rank{'s' * (self._ranks > 1)} a node. "
            f"Generating on {', '.join(self._engines)}"
        )
        saved_before = checkpoints.newest_step(self._run_dir) or 0
        with anyio.open_signal_receiver(signal.SIGUSR1, signal.SIGTERM) as signals:

            async def listen() -> None:
                async for received in signals:
                    # A SIGTERM is from Slurm, which has sent the steps one too.
                    self._stopping |= received == signal.SIGTERM
                    self._stop("The job's time is nearly up")

            async with in_background(listen), anyio.create_task_group() as nodes:
                nodes.start_soon(self._generate, self._config_written())
                code = await self._train()
                self._stop("")
                nodes.cancel_scope.deadline = anyio.current_time() + ENDING_SECONDS
            return self._end(code, saved_before)

    async def _train(self) -> int:
        address = _slurm(
            "sinfo", "--all", "--noheader", "--Node", f"--nodes={self._trainers[0]}", "--format=%o"
        ).split()[0]
        torchrun = [sys.executable, "-m", "trainer.slurm.torchrun", f"--nnodes={len(self._trainers)}"]
        torchrun += [
            f"--nproc-per-node={self._ranks}",
            f"--master-addr={address}",
            f"--master-port={free_port()}",
        ]
        trainer = ["-m", "trainer.main", "--no-workers", *self._settings]
        variables = {REDIS_HOST: address, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SAVE_SECONDS)}
        return await _step(self._trainers, *torchrun, *trainer, **variables)

    async def _generate(self, earlier_config: int | None) -> None:
        """Engines need the settings as the trainer has resolved them, which it writes once its model has loaded."""
        while self._config_written() == earlier_config and not self._stopping:
            await anyio.sleep(0.2)
        async with anyio.create_task_group() as nodes:
            for node in () if self._stopping else self._engines:
                nodes.start_soon(self._keep_generating, node)

    async def _keep_generating(self, node: str) -> None:
        for restarts_left in range(self._config.generator.max_restarts, -1, -1):
            code = await _step([node], sys.executable, "-m", "trainer.slurm", "--engines", *self._settings)
            # Only the steps are told when a preemption's grace time begins. The exit code does not show that, because
            # srun gives 0 for a node that has failed too.
            with suppress(SaltstreamError):  # training goes on while Slurm's controller is away
                if not self._stopping and self._status().preempted:
                    self._stop("The job is preempted")
            if self._stopping:
                return
            if code == ConfigError.exit_code or not restarts_left:
                break
            await anyio.sleep(RESTART_SECONDS)
            if self._stopping:
                return
            log.warning(f"The engines on {node} have ended. Starting them again")
        log.warning(f"The engines on {node} have stopped for good")
        self._lost.append(node)
        if len(self._lost) == len(self._engines):
            self._stop("No node is left to generate")

    def _stop(self, reason: str) -> None:
        """Have the trainer save, and every step end."""
        if not self._stopping:
            self._stopping = True
            if reason:
                log.info(f"{reason}, so the run stops")
            subprocess.run(["scancel", "--signal=TERM", self._id], capture_output=True, check=False)

    def _end(self, code: int, saved_before: int) -> int:
        """A job is requeued only if it saved new steps or was preempted. Others could come back for ever."""
        identity, saved = read_identity(self._run_dir), checkpoints.newest_step(self._run_dir) or 0
        if identity and identity.finished_step is not None and (code == 0 or saved > saved_before):
            return 0
        if not (status := self._status()).running:
            return 1  # it was cancelled, or Slurm is requeuing it
        if not status.preempted and (saved == saved_before or RunFolder(self._run_dir).last_error()):
            raise SaltstreamError(
                "The job is not requeued, because the run failed or saved no new step. The cause is above. Once it is "
                "corrected, the same command goes on."
            )
        log.info(f"Requeuing the job, which will go on after step {saved}")
        _slurm("scontrol", "requeue", self._id)
        return 0

    def _status(self) -> _Status:
        state, at = _slurm("squeue", "--noheader", f"--jobs={self._id}", "--Format=State,PreemptTime").split()
        return _Status(state == "RUNNING", at[0].isdecimal())

    def _config_written(self) -> int | None:
        path = self._run_dir / CONFIG
        return path.stat().st_mtime_ns if path.exists() else None
