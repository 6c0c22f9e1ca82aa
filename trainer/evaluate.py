"""Plays the evaluation set once, with no training, and prints mean rewards and pass@k.

It takes the settings of trainer.main. model.name may also be a checkpoint, a run's final/, or a run folder for
its newest checkpoint. The episodes are kept in a new folder under <run.dir>-eval.
"""

import argparse
import json
import os
from typing import Any

from buffer.errors import ConfigError
from buffer.text import printable
from rollout.cli import command_parser, run_command
from rollout.model.allocator import importing_model_libraries
from trainer.config.parse import from_arguments
from trainer.evaluation import STDERR


def table(result: dict[str, Any]) -> str:
    kinds = ["reward_mean", "reward", "pass", "task", "metric"]
    kinds += [f"{name}_fraction" for name in ("truncated", "unfinished", "unscored")]
    keys = [key for key in result if STDERR + key in result]
    keys.sort(key=lambda key: kinds.index(key.partition("/")[0].partition("@")[0]))
    width = max(map(len, keys))
    rows = [f"{'':{width}} {'mean':>10} {'std. error':>10}"]
    for key in keys:
        error = result[STDERR + key]
        rows.append(f"{key:{width}} {result[key]:10.4f} {'none' if error is None else f'{error:.4f}':>10}")
    failed = f", of which {result['failed_prompts']} failed" if result["failed_prompts"] else ""
    sampling = f"temperature {result['temperature']:g}" if result["temperature"] else "greedy"
    by_name = any(key.startswith("pass@1/") for key in keys)
    followed = result["pass_on"] or ("the reward that the figure names" if by_name else "its total reward")
    lines = [
        f"Model: {result['model']}",
        f"Prompts: {result['prompts']}{failed}. Samples of each: {result['samples_per_prompt']}, {sampling}",
        *rows,
        f"A sample passes if {followed} is at least {result['pass_reward']:g}.",
        f"The results and episodes are in {result['dir']}",
    ]
    return printable("\n".join(lines))


def main() -> None:
    parser = command_parser("trainer.evaluate", __doc__)
    parser.usage = "%(prog)s [CONFIG.toml] [key=value ...] [--json]"
    parser.add_argument("settings", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print the figures as one line of JSON")
    arguments = parser.parse_intermixed_args()
    if not arguments.settings:
        raise ConfigError("Give a run's config file, or set model.name, env.name and data.eval.")
    if os.path.isdir(first := arguments.settings[0]):
        raise ConfigError(
            f"{first} is a folder. Give the run's config file first, and then the weights as model.name={first}"
        )
    config = from_arguments(arguments.settings)

    with importing_model_libraries():
        from trainer.launch.eval_job import evaluate_model

    result = evaluate_model(config)
    print(json.dumps(result) if arguments.json else table(result))


if __name__ == "__main__":
    run_command(main)
