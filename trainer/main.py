"""Trains a model. Starts what it is not given, Redis and workers, and resumes if run again.

usage: python -m trainer.main [CONFIG.toml] [key=value ...]

With no arguments it runs the demo. A value is read as TOML, or else as plain text.
"""

import logging
import os
import sys
from pathlib import Path

import anyio

from buffer.console import run_command
from rollout.allocator import keep_freed_memory
from rollout.task import Tasks
from trainer import checkpoints
from trainer.config import from_arguments, warn_of_risks
from trainer.data import load_dataset, read_dataset
from trainer.folder import RunFolder
from trainer.identity import Identity, check_unchanged, new_identity, read_identity
from trainer.schema import SETTINGS
from trainer.settings import Config

log = logging.getLogger(__name__)


def run(config: Config) -> None:
    """Cheap checks come first, and nothing is written until all have passed."""
    warn_of_risks(config)
    folder = RunFolder(Path(config.run.dir))
    tasks = Tasks(config.env, os.getcwd())
    dataset = load_dataset(config, tasks)
    evaluation = read_dataset(config, "data.eval", config.data.eval) if config.data.eval else None
    wanted = new_identity(config, dataset.fingerprint)
    finished = _identity(folder.path, wanted).finished_step
    if finished is not None and finished >= config.trainer.steps and (folder.path / "final").exists():
        log.info(
            f"This run finished at step {finished}: see {folder.path / 'final'}. Raise trainer.steps to go on"
        )
        return

    from trainer.launch import Launch  # loads torch, which takes seconds
    from trainer.prepare import prepare

    prepared = anyio.run(prepare, config, tasks, dataset, evaluation)
    with folder.owned(config.redis.lease_s):
        anyio.run(Launch(prepared, folder, _identity(folder.path, wanted)).run)


def _identity(run_dir: Path, wanted: Identity) -> Identity:
    """The run to continue. One that never reached a checkpoint has nothing to lose by a change."""
    stored = read_identity(run_dir)
    if stored and (checkpoints.saved(run_dir) or (run_dir / "final").exists()):
        check_unchanged(stored, wanted, run_dir)
        return stored
    return stored if stored and stored.locked == wanted.locked else wanted


def main() -> None:
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(__doc__)
        for setting in SETTINGS.values():
            print(f"{setting.name} = {setting.default!r}\n    {setting.help}")
        return
    keep_freed_memory()
    run(from_arguments(sys.argv[1:]))


if __name__ == "__main__":
    run_command(main)
