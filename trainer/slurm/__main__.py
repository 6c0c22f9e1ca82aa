"""Runs trainer.main across the nodes of a Slurm job: sbatch recipes/slurm.sh CONFIG.toml [key=value ...]"""

import argparse
from pathlib import Path

import anyio

from buffer.errors import ConfigError
from rollout.cli import command_parser, run_command
from trainer.config.parse import from_arguments
from trainer.slurm.job import Job


def main() -> int:
    parser = command_parser("trainer.slurm", __doc__)
    parser.usage = "%(prog)s CONFIG.toml [key=value ...]"
    parser.add_argument("settings", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(
        "--engines", action="store_true", help="generate on this node (the job gives this itself)"
    )
    arguments = parser.parse_intermixed_args()
    if not arguments.settings:
        raise ConfigError("Give a config file: sbatch recipes/slurm.sh CONFIG.toml")
    config = from_arguments(arguments.settings)
    if not arguments.engines:
        return anyio.run(Job(config, arguments.settings).run)
    from trainer.slurm.engine_node import generate

    anyio.run(generate, Path(config.run.dir))
    return 0


if __name__ == "__main__":
    run_command(main)
