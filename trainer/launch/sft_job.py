"""Supervised training: its checks and its loop, on the learner, the checkpoints and the records that RL uses."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import anyio
import numpy as np
from anyio.to_thread import run_sync
from msgspec.structs import replace

from buffer.errors import ConfigError, Replaced, SaltstreamError, first_error
from buffer.messages import Batch, Group, Position, Prompt, Trajectory
from rollout.errors import EpisodeError
from rollout.settings import Dtype, EngineSettings
from trainer.algorithms.averaging import weigh_episodes
from trainer.data.conversations import sequence_of
from trainer.data.dataset import Dataset
from trainer.distributed.world import world_size
from trainer.episode_view import decode_one, for_terminal, pieces_lines
from trainer.evaluation import STDERR, is_due, mean_and_error
from trainer.launch.launcher import until_signal
from trainer.launch.preflight import CheckedModel, check_model, context_limit, model_limit, placed
from trainer.launch.saving import Saving, write_report
from trainer.learner.learner_group import LearnerGroup
from trainer.learner.schedule import learning_rate
from trainer.monitoring.progress import Progress
from trainer.monitoring.trackers import Trackers
from trainer.prefix_tree.packing import PassLimits, RankBatch, pack_for_ranks
from trainer.run_folder.layout import FINAL
from trainer.run_folder.writer import RunWriter
from trainer.sample import Sample
from trainer.settings import Config, value_of

log = logging.getLogger(__name__)

_ONLY_FOR_RL = ("teacher.name", "teacher.url", "run.audit", "trainer.updates_per_batch", "data.rest_epochs")
HELD_OUT_ROWS = 256  # that are packed at a time


def prepare_supervised(
    config: Config, dataset: Dataset, evaluation: Dataset | None, precision: tuple[Dtype, Dtype] | None
) -> CheckedModel:
    for name in _ONLY_FOR_RL:
        if (default := value_of(Config(), name)) != value_of(config, name):
            unset = "" if default is None else f", or set it to {str(default).lower()}"
            raise ConfigError(f"{name} is only for RL. Leave it out{unset}.")
    if config.trainer.keep_best not in (None, "loss"):
        raise ConfigError(
            "Supervised training evaluates only its held-out loss. Set trainer.keep_best = loss."
        )
    config, model_config, tokenizer, chat = check_model(config, dataset, evaluation)
    context = context_limit(config, model_limit(model_config))

    def check(row: bytes, files: dict[str, bytes]) -> None:
        if (length := len(sequence_of(row, files, chat).tokens)) > context:
            raise EpisodeError(
                f"The conversation has {length} tokens, and generator.max_context_tokens is {context}. Raise that, "
                "or drop the row in data.transform"
            )

    for rows in filter(None, (dataset, evaluation)):
        rows.check_each(chat, check)
    generator = replace(config.generator, max_context_tokens=context, workers=0)
    config = replace(config, generator=generator, engine=EngineSettings())
    config, placement = placed(config, model_config, chat, precision, world_size())
    return CheckedModel(config, dataset, evaluation, tokenizer, chat, placement)


def describe(run: CheckedModel) -> str:
    """The end of `--check`."""
    sample = decode_one(
        Batch([as_group(run, run.dataset.evaluation_prompt(0), 1)], [], Position()), run.chat.decode
    )
    held_out = f", and {len(run.evaluation)} held out" if run.evaluation else ""
    first = f"Conversations: {len(run.dataset)}{held_out}. Only the model's parts are learned. The first:"
    return for_terminal([first, *pieces_lines(sample), "All checks passed."])


def as_group(run: CheckedModel, prompt: Prompt, step: int) -> Group:
    """A conversation in the form that the records take."""
    trajectory = Trajectory(sequences=[sequence_of(prompt.row, prompt.images, run.chat)], reward=0.0)
    return Group(
        ticket=prompt.ticket,
        prompt_id=prompt.prompt_id,
        epoch=prompt.epoch,
        lineage="",
        start_version=step - 1,
        salt=None,
        worker="",
        trajectories=[trajectory],
        images=prompt.images,
    )


class SupervisedJob:
    def __init__(self, run: CheckedModel, writer: RunWriter, learners: LearnerGroup) -> None:
        self._run, self._writer, self._learners = run, writer, learners
        self._settings = run.config.trainer
        self._position = writer.state.position
        self._updating = (
            False  # while this is true, the weights are ahead of the position and must not be saved
        )

    async def run(self) -> bool:
        """Returns False if a signal stopped the run."""
        self._writer.begin()
        try:
            async with until_signal(self._on_signal):
                with anyio.CancelScope(shield=True):
                    return await run_sync(self._run_and_save)
        except ExceptionGroup as errors:
            raise first_error(errors) from None
        return False

    def _on_signal(self) -> None:
        log.info("Stopping. The last completed step will be saved")
        self._learners.interrupted.set()

    def _run_and_save(self) -> bool:
        run, writer, config = self._run, self._writer, self._run.config
        # The likelihood is the model's own, at temperature 1, and nothing is published that could need patches.
        plain = replace(config.generator, temperature=1.0), replace(config.model, dtype="float32")
        self._learners.load(replace(config, generator=plain[0], model=plain[1]), writer.checkpoint)
        writer.note_model()
        with ExitStack() as files:
            self._records = files.enter_context(closing(writer.open_records()))
            self._trackers = files.enter_context(
                closing(Trackers(config, writer.identity.run_id, self._position.step))
            )
            self._saving = Saving(run, writer, self._learners)
            self._checkpoints = self._saving.checkpointer("", self._records)
            self._progress = Progress(self._settings.steps)
            resumed = f", resuming after step {self._position.step}" if self._position.step else ""
            log.info(
                f"Training {config.model.name} on {len(run.dataset)} conversations in {config.run.dir}{resumed}"
            )
            try:
                finished = self._train()
            except Exception as error:
                if not (self._updating or isinstance(error, Replaced)):
                    with suppress(SaltstreamError):
                        self._checkpoints.save(self._position)
                raise
            self._checkpoints.save(self._position)
        if finished:
            writer.finish(self._position.step)
        if self._position.step:
            write_report(writer.folder)
        log.info(
            f"Finished. The trained model is in {writer.folder.path / FINAL}"
            if finished
            else f"Stopped after step {self._position.step}. The same command resumes the run"
        )
        return finished

    def _train(self) -> bool:
        settings, resumed = self._settings, self._position.step > self._writer.identity.first_step
        while True:
            step = self._position.step
            if step == settings.steps or (
                settings.checkpoint_every and step % settings.checkpoint_every == 0
            ):
                self._checkpoints.save(self._position)
            if step == settings.steps:
                self._saving.write_final()
            due = step == self._writer.identity.first_step or is_due(step, settings)
            if self._run.evaluation and due and step not in self._records.evaluated:
                self._evaluate(self._run.evaluation, step)
            if step == settings.steps or self._learners.interrupted.is_set():
                return not self._learners.interrupted.is_set()
            self._step(step + 1, {"resumed": True} if resumed else {})
            resumed = False

    def _step(self, step: int, marks: dict[str, Any]) -> None:
        began, first, size = time.monotonic(), self._position.next_ticket, self._settings.batch_size
        groups = [as_group(self._run, self._run.dataset.prompt_at(first + n), step) for n in range(size)]
        stats = self._learners.backward(self._packed(groups))
        if self._learners.interrupted.is_set():  # the backward pass was cut short
            return
        self._updating = True
        norm, seconds = self._learners.update(step), time.monotonic() - began
        metrics = marks | {
            "step": step,
            "loss": stats.loss,
            **stats.terms,
            "lr": learning_rate(step, self._settings),
            "grad_norm": norm,
            "sampled_tokens": sum(len(one.logprobs) for group in groups for one in group.sequences),
            "trained_tokens": sum(len(tree.tokens) for tree in stats.trees),
            "step_seconds": seconds,
            "wait_seconds": 0.0,
            "train_seconds": seconds,
            "time": time.time(),
        }
        batch = Batch(groups, [], replace(self._position, step=step, next_ticket=first + size))
        self._records.append(batch, metrics, decode_one(batch, self._run.chat.decode))
        self._position, self._updating = batch.position, False
        self._progress.step(metrics)
        self._trackers.add(metrics)

    def _evaluate(self, rows: Dataset, step: int) -> None:
        began = time.monotonic()
        losses: list[list[float]] = []
        for first in range(0, len(rows), HELD_OUT_ROWS):
            prompts = map(rows.evaluation_prompt, range(first, min(first + HELD_OUT_ROWS, len(rows))))
            losses += self._losses(list(map(partial(as_group, self._run, step=step), prompts)))
            if self._learners.interrupted.is_set():
                return
        mean, error = mean_and_error(losses)
        result = {"step": step, "loss": mean, STDERR + "loss": error, "prompts": len(rows)}
        result["seconds"] = time.monotonic() - began
        self._saving.keep_if_best(result)
        self._records.add_evaluation(result)
        self._progress.evaluation(result)
        self._trackers.add(result, "eval/")

    def _losses(self, groups: list[Group]) -> Iterator[list[float]]:
        """Those of each conversation's tokens. No engine gave a logprob, so a log ratio is the logprob itself."""
        stats = self._learners.measure(self._packed(groups))
        if ends := list(
            np.cumsum([len(one.sequence.logprobs) for tree in stats.trees for one in tree.samples])
        ):
            yield from (part.tolist() for part in np.split(-np.concatenate(stats.log_ratios), ends[:-1]))

    def _packed(self, groups: list[Group]) -> list[RankBatch]:
        return packed(groups, self._run.config, self._learners.limits)


def packed(groups: list[Group], config: Config, limits: PassLimits) -> list[RankBatch]:
    samples = [Sample.of(sequence) for group in groups for sequence in group.sequences]
    for sample in samples:
        sample.advantages[:] = 1
    weigh_episodes([[sample] for sample in samples], config)
    files = {name: file for group in groups for name, file in group.images.items()}
    return [share.with_images(files) for share in pack_for_ranks(samples, limits)]
