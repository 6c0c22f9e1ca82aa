"""Plays real episodes of the first prompts in the foreground, and prints them. It trains nothing and keeps nothing.

It takes the settings of trainer.main. The task runs in this process, with no time limit, so print and breakpoint()
work in it. model.name may also be a checkpoint, a run's final/, or a run folder for its newest checkpoint.
"""

import argparse
import os

from buffer.errors import ConfigError
from rollout.cli import command_parser, run_command
from rollout.model.allocator import importing_model_libraries
from rollout.tasks.processes.guarded_calls import notice_alarms
from rollout.tasks.registry import Tasks
from rollout.variables import task_environment
from trainer.config.parse import from_arguments
from trainer.config.sources import routed_env
from trainer.data.dataset import Data


def main() -> int:
    parser = command_parser("trainer.play", __doc__)
    parser.usage = "%(prog)s [CONFIG.toml] [key=value ...] [--prompts N] [--samples K]"
    parser.add_argument("settings", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--prompts", metavar="N", type=int, default=1, help="how many to play (default: 1)")
    parser.add_argument("--samples", metavar="K", type=int, help="episodes of each (default: as in training)")
    arguments = parser.parse_intermixed_args()
    if arguments.prompts < 1 or (arguments.samples is not None and arguments.samples < 1):
        raise ConfigError("--prompts and --samples must be 1 or more.")
    config = from_arguments(arguments.settings)
    with task_environment():
        notice_alarms()
        tasks = Tasks(routed_env(config), os.getcwd())
        data = Data(config, tasks)
        dataset = data.training(data.new_split())
        with importing_model_libraries():
            from trainer.launch.play_job import play

        return play(config, tasks, dataset, arguments.prompts, arguments.samples)


if __name__ == "__main__":
    run_command(main)
