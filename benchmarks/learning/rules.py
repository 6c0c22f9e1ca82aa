"""Ranks update rules under staleness, on the small model of proxy.py, through the trainer's own losses.

Each rule trains on two tasks, at three learning rates and with eight seeds. A step has 16 groups of 8, which were
sampled by the weights of LAG steps before. The advantage, Adam and the clipping of the gradient are as in a real run,
except that Adam also steps when a batch has no gradient.

Two ideas that the trainer does not have are tried too. `+centred` is score centering (arXiv 2609.20807), over the whole
vocabulary, which is the most that it could gain. `+ahead` samples from the weights plus LAG times the last update.
"""

import argparse
import multiprocessing
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from benchmarks.common import CORES, report
from benchmarks.learning import proxy
from trainer.losses import LOSSES, LossInputs, grpo
from trainer.settings import TrainerSettings

GROUPS, EPISODES = 16, 8
RATES = (5e-4, 1.5e-3, 4e-3)
RULES = (*LOSSES, "ppo+centred", "dppo+centred", "token_mask+centred", "ppo+ahead", "dppo+ahead")
CURVE_EVERY = 10


@cache
def _advantages(rewards: tuple[bool, ...]) -> np.ndarray:
    return grpo(np.array(rewards, np.float64))


def _drift(loss, inputs: LossInputs, new: Tensor, old: Tensor) -> Tensor:
    """The loss that each token's place would have on average over the sampler's choices, with the same advantage.

    Without clipping, its gradient is 0. Subtracting it therefore removes only the push that clipping adds.
    """
    advantages = inputs.advantages.repeat_interleave(proxy.DIGITS)
    every_digit = replace(
        inputs, logprobs=new.flatten(), sampled_logprobs=old.flatten(), advantages=advantages
    )
    return (old.exp().flatten() * loss(every_digit)[0]).view(-1, proxy.DIGITS).sum(1)


def train(steps: int, seeds: int, device: str, case: tuple[str, str, int]) -> dict[str, list]:
    """Rewards by [rate, seed]: that of the last weights, and a curve of the weights along the way."""
    (task_name, rule, lag), task = case, proxy.TASKS[case[0]]
    torch.set_num_threads(1)
    start = _warm_start(task_name).to(device)
    torch.manual_seed(1)
    name, *extras = rule.split("+")
    loss, settings = LOSSES[name], TrainerSettings(loss=name)
    with torch.device(device):
        rates = torch.tensor(RATES).repeat_interleave(seeds)[:, None]
        # Adam moves `moved` at a rate of 1, and each copy's weights follow at their own rate.
        moved = torch.zeros(len(rates), start.shape[1], requires_grad=True)
        optimizer, weights = torch.optim.Adam([moved], 1.0), start.expand_as(moved)
        published, curve = deque([weights], lag + 1), []
        for step in range(steps):
            if step % CURVE_EVERY == 0:
                curve.append(proxy.mean_reward(weights, task, 128))
            prompts = proxy.new_prompts(len(rates), GROUPS).repeat_interleave(EPISODES, 1)
            replies, old = proxy.sample(published[0], prompts)
            groups = task.is_right(prompts, replies).view(-1, EPISODES).tolist()
            advantages = torch.tensor(np.stack([_advantages(tuple(rewards)) for rewards in groups])).float()

            trained = weights.clone().requires_grad_()
            new = proxy.reply_logprobs(trained, prompts, replies)
            inputs = LossInputs(
                logprobs=proxy.of_tokens(new, replies).flatten(),
                sampled_logprobs=proxy.of_tokens(old, replies).flatten(),
                advantages=advantages.flatten().repeat_interleave(proxy.LENGTH),
                sequences=torch.arange(advantages.numel()).repeat_interleave(proxy.LENGTH),
                settings=settings,
                tokens=replies.flatten(),
                arrays={},
            )
            losses = loss(inputs)[0] - (_drift(loss, inputs, new, old) if "centred" in extras else 0)
            # All replies are equally long, so every way of averaging gives the same.
            (gradient,) = torch.autograd.grad(losses.view(len(rates), -1).mean(1).sum(), trained)
            moved.grad = gradient * (settings.max_grad_norm / gradient.norm(dim=1, keepdim=True)).clamp(max=1)
            optimizer.step()
            before, weights = weights, start + rates * moved.detach()
            published.append(weights + lag * (weights - before) if "ahead" in extras else weights)
        final = proxy.mean_reward(weights, task).view(len(RATES), seeds)
    return {"final": final.tolist(), "curve": torch.stack(curve, 1).view(len(RATES), seeds, -1).tolist()}


@cache
def _warm_start(task: str) -> Tensor:
    return proxy.warm_start(proxy.TASKS[task])


def table(results: dict[tuple[str, str, int], dict[str, list]], lags: list[int]) -> list[str]:
    """A row for each rule and lag. A cell has the mean final reward over the seeds."""
    columns = [f"{task} {rate:g}" for task in proxy.TASKS for rate in RATES]
    rows, errors = [f"| Rule | Lag | {' | '.join(columns)} | Mean | Mean over the run |"], []
    for lag, rule in product(lags, RULES):
        if runs := [results[task, rule, lag] for task in proxy.TASKS if (task, rule, lag) in results]:
            finals = np.concatenate([run["final"] for run in runs])
            errors += list(finals.std(1, ddof=1) / finals.shape[1] ** 0.5)
            cells = [*finals.mean(1), finals.mean(), np.mean([run["curve"] for run in runs])]
            rows.append(f"| `{rule}` | {lag} | {' | '.join(f'{cell:.2f}' for cell in cells)} |")
    return [
        *rows,
        f"A cell's standard error is {np.median(errors):.3f} at the median, and at most {max(errors):.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 2, 8])
    parser.add_argument("--rules", nargs="+", choices=RULES, default=RULES)
    parser.add_argument("--processes", type=int, default=int(CORES))
    options = parser.parse_args()
    # With no lag every ratio is 1, and all rules are the same.
    cases = [
        (task, rule, lag)
        for lag, rule, task in product(options.lags, options.rules, proxy.TASKS)
        if lag or rule == options.rules[0]
    ]
    run = partial(train, options.steps, options.seeds, "cuda" if torch.cuda.is_available() else "cpu")
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        results = dict(zip(cases, pool.map(run, cases), strict=True))
    report(
        "rules",
        table(results, options.lags),
        {" ".join(map(str, case)): run for case, run in results.items()},
    )


if __name__ == "__main__":
    main()
