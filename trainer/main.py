"""Trains a model. Starts what it is not given, Redis and workers, and resumes if run again.

With no arguments it runs the demo. A value is read as TOML, or else as plain text.
"""

import argparse

from buffer.errors import ConfigError
from rollout.cli import command_parser, run_command
from rollout.model.allocator import importing_model_libraries, keep_freed_memory
from rollout.variables import task_environment
from trainer.config.parse import from_arguments
from trainer.config.schema import SETTINGS


def _parser() -> argparse.ArgumentParser:
    parser = command_parser("trainer.main", __doc__)
    parser.usage = "%(prog)s [--check] [--no-workers] [CONFIG.toml] [key=value ...]"
    parser.epilog = "settings:\n" + "\n".join(
        f"  {setting.name} = {setting.shown_default}\n      {setting.help}" for setting in SETTINGS.values()
    )
    parser.add_argument("settings", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(
        "--check", action="store_true", help="check the config, data, task and connections, and do not train"
    )
    parser.add_argument(
        "--no-workers",
        action="store_true",
        help="leave workers and engines to other nodes, as a Slurm job does",
    )
    return parser


def main() -> None:
    arguments = _parser().parse_intermixed_args()
    config = from_arguments(arguments.settings)
    if config.is_supervised:
        raise ConfigError(
            f"The run in {config.run.dir} is a supervised one. Go on with it by python -m trainer.sft. For RL, set "
            "another run.name, and its final/ as model.name."
        )
    keep_freed_memory()
    if arguments.check:
        with importing_model_libraries():
            from trainer.launch.dry_run import dry_run
            from trainer.launch.run import check, without_workers

        with task_environment():
            print(*dry_run(check(without_workers(config) if arguments.no_workers else config)), sep="\n")
    else:
        from trainer.launch.run import run

        run(config, no_workers=arguments.no_workers)


if __name__ == "__main__":
    run_command(main)
