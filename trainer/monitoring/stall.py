"""Warns when steps in a row teach the model nothing, and names the likely cause."""

import logging
import shlex
from functools import partial

from buffer.messages import Batch
from trainer.monitoring.gradient import had_no_gradient
from trainer.monitoring.metrics import Metrics
from trainer.settings import Config, value_of

log = logging.getLogger(__name__)

# The warning is given after this many such steps in a row.
WARN_AFTER = (3, 30, 300, 3000)


class StallWatch:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._steps = 0

    def add_step(self, batch: Batch, metrics: Metrics) -> None:
        setting = partial(value_of, self._config)
        idle = had_no_gradient(metrics["grad_norm"], metrics["zero_variance_fraction"], setting)
        self._steps = self._steps + 1 if idle else 0
        if self._steps in WARN_AFTER or self._steps == self._config.trainer.steps:
            log.warning(
                f"Step {batch.step}: {self._steps} steps in a row gave no gradient from the rewards, so the model "
                f"is not learning. {self._cause(batch, metrics)} To read the replies: "
                f"python -m trainer.episodes {shlex.quote(self._config.run.dir)} --step {batch.step}"
            )

    def _cause(self, batch: Batch, metrics: Metrics) -> str:
        cut_off = metrics["truncated_fraction"]
        raise_limit = "Raise generator.max_new_tokens or generator.max_context_tokens."
        if self._config.trainer.advantage == "none" and not self._config.teacher.is_set:
            return "trainer.advantage = none leaves the rewards out. Change it, or set teacher.name."
        if metrics["clip_fraction"] == 1:
            return f"The loss {self._config.trainer.loss} clipped or masked every token. Widen its bounds."
        if metrics["zero_variance_fraction"] < 1:
            if self._config.trainer.mask_truncated and cut_off > 0:
                return f"trainer.mask_truncated leaves out the {cut_off:.0%} that were cut off. {raise_limit}"
            return "Rewards do differ within groups, so look at trainer.advantage and trainer.loss."
        same = "Every episode of a group got the same reward"
        if metrics["reward_std"] == 0:
            same = f"Every episode got the reward {batch.groups[0].trajectories[0].reward:g}"
        if unscored := metrics["unscored_fraction"]:
            return f"{same}, but {unscored:.0%} have no score. If those are wrong answers, give them one."
        if (unfinished := metrics["unfinished_fraction"]) > 0.5:
            return f"{same}, and a limit ended {unfinished:.0%}. Raise generator.max_turns, or the context."
        if all(len({s.tokens.tobytes() for s in group.sequences}) == 1 for group in batch.groups):
            return f"{same}, because a group's replies are all alike. Raise generator.temperature."
        if cut_off > 0.5:
            return f"{same}, and {cut_off:.0%} were cut off before their end. {raise_limit}"
        return (
            f"{same}. The task may be too hard or too easy, or the reward may not read the replies as meant."
        )
