"""The demo's time to a reward of 0.6, beside TRL's GRPOTrainer with the same settings.

Episodes end after the demo's first question, since TRL cannot ask a second. The goal is reached when the last three
batches average 0.6, and the clock starts with the first step. Saltstream is asynchronous, as in the demo.

Both sides run in float32, on all cores. TRL runs without gradient checkpointing, with the allocator setting that speeds
us up, and with micro-batches of `--trl-micro-batch` samples.
"""

import argparse
import json
import math
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from benchmarks.common import CORES, MODEL, alternate, in_new_process, report, scratch
from rollout.model.allocator import keep_freed_memory
from rollout.tasks.builtin.stock import Stock
from tests.support.servers import ROOT

SAMPLES, LAST = 8, 3


def first_integer(completions, answer, **_):
    found = (re.search(r"\d+", completion[0]["content"]) for completion in completions)
    return [float(bool(number) and int(number[0]) == int(a)) for number, a in zip(found, answer, strict=True)]


def coin(completions, **_):
    """Every group gets unequal rewards, so none can be left out of training."""
    return [random.random() for _ in completions]


@dataclass(frozen=True)
class Match:
    """What both sides are given."""

    model: str = MODEL
    task: str = "stock"
    reward: Callable[..., list[float]] = first_integer  # the same task, in TRL's form
    prompts: int = 4
    new_tokens: int = 16
    lr: float = 3e-5
    context: int = 4096
    bfloat16: bool = False  # on a GPU if there is one
    bound: int = 0  # Saltstream's. TRL is always synchronous
    goal: float = math.inf  # TRL stops at this reward
    image_kwargs: dict | None = None  # if this is set, each row has the path of an `image`

    def steps_to_goal(self, history: list[tuple[float, float]]) -> int | None:
        rewards = [reward for _, reward in history]
        ends = range(LAST, len(rewards) + 1)
        return next((end for end in ends if fmean(rewards[end - LAST : end]) >= self.goal), None)


DEMO = Match(new_tokens=10, context=512, bound=1, goal=0.6)


def run_trl(
    folder: Path, data: Path, steps: int, micro_batch: int, seed: int, match: Match
) -> list[tuple[float, float]]:
    keep_freed_memory()
    import torch
    from datasets import Dataset, Image
    from transformers import AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    history: list[tuple[float, float]] = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.monotonic()

        def on_log(self, args, state, control, logs, **_):
            if "reward" in logs:
                history.append((time.monotonic() - self.began, logs["reward"]))
                control.should_training_stop |= bool(match.steps_to_goal(history))

    config = GRPOConfig(
        output_dir=str(folder / "trl"),
        model_init_kwargs={"dtype": "bfloat16" if match.bfloat16 else "float32"},
        use_cpu=not (match.bfloat16 and torch.cuda.is_available()),
        bf16=match.bfloat16,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=match.prompts * SAMPLES // micro_batch,
        num_generations=SAMPLES,
        max_completion_length=match.new_tokens,
        learning_rate=match.lr,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        max_steps=steps,
        seed=seed,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    dataset = Dataset.from_list([{"prompt": row["prompt"], "answer": row["answer"]} for row in rows])
    processor = None
    if match.image_kwargs is not None:
        dataset = dataset.add_column("image", [row["image"] for row in rows]).cast_column("image", Image())
        processor = AutoProcessor.from_pretrained(match.model, padding_side="left", **match.image_kwargs)
    trainer = GRPOTrainer(
        match.model,
        match.reward,
        config,
        train_dataset=dataset,
        processing_class=processor,
        callbacks=[Clock()],
    )
    if processor:  # its tower is frozen, as ours is
        trainer.model.base_model.requires_grad_(False)
        trainer.model.get_decoder().requires_grad_(True)
    trainer.train()
    return history


def run_ours(
    folder: Path, data: Path, steps: int, seed: int, match: Match, source: Path = ROOT
) -> list[tuple[float, float]]:
    """`source` is the checkout whose code runs."""
    from tests.support.runs import as_arguments, lines
    from tests.support.servers import Process

    settings = {
        "run.dir": str(folder / f"run-{seed}"),
        "run.seed": seed,
        "model.name": match.model,
        "env.name": match.task,
        "data.train": str(data),
        "generator.n_samples_per_prompt": SAMPLES,
        "generator.max_new_tokens": match.new_tokens,
        "generator.max_context_tokens": match.context,
        "trainer.steps": steps,
        "trainer.batch_size": match.prompts,
        "trainer.lr": match.lr,
        "trainer.fully_async.max_staleness_steps": match.bound,
        "trainer.compute_dtype": "bfloat16" if match.bfloat16 else "float32",
    } | {f"generator.image_kwargs.{name}": value for name, value in (match.image_kwargs or {}).items()}
    Process.module(
        "trainer.main",
        *as_arguments(settings),
        log=folder / "log",
        OMP_NUM_THREADS=CORES,
        PYTHONPATH=os.pathsep.join(filter(None, [str(source), os.environ.get("PYTHONPATH")])),
    ).wait(seconds=3600)
    return [(line["step_seconds"], line["reward_mean"]) for line in lines(settings, "metrics")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, help="JSON Lines with `prompt` and `answer` (default: generated)"
    )
    parser.add_argument(
        "--steps", type=int, default=24, help="the most that either side gets to reach the goal"
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--trl-micro-batch", type=int, default=8)
    options = parser.parse_args()
    with scratch() as folder:
        data = options.data.resolve() if options.data else folder / "rows.jsonl"
        if not options.data:
            data.write_text("\n".join(map(json.dumps, Stock.prompts(turns=1))))
        ours, theirs = iter(range(options.seeds)), iter(range(options.seeds))
        contestants = {
            "Saltstream": lambda: run_ours(folder, data, options.steps, next(ours), DEMO),
            "TRL": lambda: in_new_process(
                run_trl, folder, data, options.steps, options.trl_micro_batch, next(theirs), DEMO
            ),
        }
        results = alternate(contestants, options.seeds)

    def outcome(run: list[tuple[float, float]]) -> str:
        if steps := DEMO.steps_to_goal(run):
            return f"{sum(seconds for seconds, _ in run[:steps]):.0f} s at step {steps}"
        return f"not reached in {sum(seconds for seconds, _ in run):.0f} s"

    report(
        "versus_trl", [f"{name}: {', '.join(map(outcome, runs))}" for name, runs in results.items()], results
    )


if __name__ == "__main__":
    main()
