"""The end of `--check`: an episode of each real task against a fixed reply, and a summary."""

import json
import logging
from functools import cache

import anyio

from buffer.errors import ConfigError, first_error
from buffer.messages import Trajectory
from buffer.text import printable, shortened, without_password
from rollout.engines.dictated import Dictated
from rollout.errors import EpisodeError
from rollout.salt import WeightVersion
from rollout.tasks.boundary import Job
from rollout.tasks.players import open_player, trial
from trainer.distributed.world import world_size
from trainer.launch.preflight import CheckedRun
from trainer.prefix_tree.recompute import recomputation

log = logging.getLogger(__name__)

REPLY = "1"
PROMPT_CHARS = 2000
VERSION = WeightVersion("check", "check", 0)


async def _play(run: CheckedRun) -> dict[str, Trajectory]:
    """Plays specimens of the training and evaluation rows. Returns the first trajectory of each task."""
    generator = run.spec.generator
    engine = Dictated([[*run.chat.encode(REPLY), *run.chat.stop_tokens[:1]]], str(VERSION))
    specimens = [one for rows in (run.dataset, run.evaluation) if rows for one in rows.specimens()]
    played: dict[str, Trajectory] = {}
    specimen = specimens[0]
    try:
        async with open_player(run.spec, run.chat, cache(log.warning)) as player:
            for number, specimen in enumerate(specimens):
                job = Job(
                    group=f"check-{number}",
                    row=specimen.prompt.row,
                    images=specimen.prompt.images,
                    episodes=generator.n_samples_per_prompt,
                    temperature=generator.temperature,
                )
                group = await trial(player, job, [engine] * job.episodes)
                if failure := next((one.error for one in group if one.error), None):
                    raise EpisodeError(failure)
                played.setdefault(specimen.task, group[0])
    except Exception as errors:
        if not isinstance(error := first_error(errors), EpisodeError):
            raise error from None
        raise ConfigError(
            f"The task fails on prompt {specimen.prompt.prompt_id} ({specimen.place}) when the model replies "
            f"{REPLY!r}: {error}"
        ) from None
    return played


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_sent(run: CheckedRun, trajectory: Trajectory) -> str:
    sequence = trajectory.sequences[0]
    return _quoted(
        shortened(run.chat.decode(sequence.tokens[: sequence.spans[0].start].tolist()), PROMPT_CHARS)
    )


def dry_run(run: CheckedRun) -> list[str]:
    config, played = run.config, anyio.run(_play, run)
    names, pass_on = {name for one in played.values() for name in one.rewards}, config.eval.pass_on
    if run.evaluation and pass_on is not None and pass_on not in names:
        log.warning(
            f"Replying {REPLY!r} earned no reward named eval.pass_on = {pass_on!r}. The run will be refused if no "
            "episode of its first evaluation does."
        )
    engines = [f"{url} answers" for url in config.engine.urls]
    engines += [f"vLLM will start on {devices}" for devices in config.engine.devices]
    evaluation = f", and {len(run.evaluation)} to evaluate on" if run.evaluation else ""
    sources = [f"{name} has {rows} and gives {share:.0%}" for name, rows, share in run.dataset.shares()]
    outcomes = [
        (f"in {task}, " if len(played) > 1 else "")
        + f"replying {REPLY!r} took {one.turns} turns, and "
        + (f"earned {one.reward:g}" if one.scored else "got no score")
        for task, one in played.items()
    ]
    url, recomputes = config.redis.url, config.trainer.activation_checkpointing
    ranks, sharers = world_size(), config.trainer.context_parallel
    sharing = f", of which {sharers} share each sequence" if sharers > 1 else ""
    found = {
        "model": f"{config.model.name}, with {run.spec.max_context_tokens} tokens of context (weights not loaded)",
        "data": f"{len(run.dataset)} prompts to train on{evaluation}",
        **({"sources": "; ".join(sources)} if len(sources) > 1 else {}),
        **{
            f"prompt {number}" if len(played) > 1 else "prompt": _as_sent(run, one)
            for number, one in enumerate(played.values(), 1)
        },
        "stop tokens": ", ".join(_quoted(run.chat.decode([token])) for token in run.chat.stop_tokens)
        or "none",
        "task": "; ".join(outcomes),
        "Redis": f"{without_password(url)} answers" if url else "a private one will start",
        "engines": "; ".join(engines)
        or ("embedded" if run.placement.workers else "workers will bring their own"),
        "placement": run.placement.summary,
        "training": f"{config.trainer.compute_dtype}, in passes of {config.trainer.micro_batch_tokens:,} tokens, "
        + (f"with {recomputation(recomputes)}" if recomputes else "without recomputation"),
        **({"ranks": f"{ranks}{sharing}"} if ranks > 1 else {}),
        "weights": f"{config.weights.url} can be written" if config.weights.url else "in the run folder",
        "run folder": config.run.dir,
    }
    return [*(printable(f"{name:>11}: {text}") for name, text in found.items()), "All checks passed."]
