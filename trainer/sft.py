"""Supervised training on the assistant's turns in data.train. It needs no Redis or engine, and resumes if run again.

It takes the settings of trainer.main. The run's final/ can be an RL run's model.name.
"""

import argparse

from buffer.errors import ConfigError
from rollout.cli import command_parser, run_command
from rollout.model.allocator import keep_freed_memory
from trainer.config.parse import from_arguments
from trainer.launch.run import check, run
from trainer.settings import SUPERVISED


def main() -> None:
    parser = command_parser("trainer.sft", __doc__)
    parser.usage = "%(prog)s [--check] [CONFIG.toml] [key=value ...]"
    parser.add_argument("settings", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(
        "--check", action="store_true", help="check every row, show the first, and do not train"
    )
    arguments = parser.parse_intermixed_args()
    if not arguments.settings:
        raise ConfigError("Give a config file, or set model.name and data.train.")
    config = from_arguments([*arguments.settings, f"trainer.loss={SUPERVISED}"])
    keep_freed_memory()
    if arguments.check:
        checked = check(config)
        from trainer.launch.sft_job import describe

        print(describe(checked))
    else:
        run(config)


if __name__ == "__main__":
    run_command(main)
