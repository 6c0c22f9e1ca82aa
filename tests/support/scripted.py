"""Plays real episodes against replies that a test dictates."""

import json

import anyio
from msgspec.structs import replace

from buffer.errors import first_error
from buffer.messages import Lease, Prompt
from rollout.engines.base import Completion
from rollout.groups import GroupMaker
from rollout.scores import settle
from rollout.tasks.boundary import Callbacks, Job
from rollout.tasks.play import LocalPlayer
from rollout.tasks.players import no_outage, open_player, play_all
from rollout.tasks.registry import Tasks
from tests.support.rig import group_for, worker_spec


class Dictated:
    def __init__(self, chat, replies, seconds=0.0):
        self.replies, self.requests, self.seconds = [list(chat.encode(text)) for text in replies], [], seconds

    async def generate(self, request):
        tokens = self.replies[min(len(self.requests), len(self.replies) - 1)][: request.max_tokens]
        self.requests.append(request)
        await anyio.sleep(self.seconds)
        return Completion(tokens=tokens, logprobs=[-1.0] * len(tokens), versions=[("run:a:0", len(tokens))])


async def play_group(folder, chat, engine, name, row=None, env=None, warn=print, ticket=0, **generator):
    spec = worker_spec(
        folder, {"name": name} | (env or {}), **{"n_samples_per_prompt": 1, "context": 10**5} | generator
    )
    lease = Lease("id", Prompt(ticket, "0", 0, json.dumps(row or {"prompt": "Hello?"})), "a", 0, 0)
    # A task's process refuses a config with groups of one, but it plays as many episodes as it is asked to.
    valid = replace(spec, generator=replace(spec.generator, n_samples_per_prompt=2))
    try:
        async with open_player(valid, chat, warn) as player:
            return await GroupMaker("run", spec, player, engine).make(lease, "w", "float32")
    except ExceptionGroup as errors:
        raise first_error(errors) from None


def local_maker(spec, chat, engine):
    """It plays in this process, and serves no agents."""
    return GroupMaker("run", spec, LocalPlayer(spec, chat, Tasks(spec.env, "."), print), engine)


async def play_one(*args, **options):
    return (await play_group(*args, **options)).trajectories[0]


def sampled_text(chat, sequence):
    return chat.decode(sequence.tokens[sequence.sampled()].tolist())


async def play_each(folder, chat, name, scripts, row=None, env=None, **generator):
    """A group with an episode for each script, which has its replies in order. It may all have failed."""
    spec = worker_spec(folder, {"name": name} | (env or {}), **{"context": 10**5} | generator)
    engines = [Dictated(chat, [f"{reply}<|im_end|>" for reply in script]) for script in scripts]
    job = Job(group="id", row=json.dumps(row or {"prompt": "Hello?"}), episodes=len(scripts), temperature=1.0)
    async with open_player(spec, chat, print) as player:
        worker = Callbacks(lambda episode, request: engines[episode].generate(request), no_outage)
        rewarded, unscored = settle(await play_all(player, job, worker), spec.env.unfinished_reward)
    lease = Lease("id", Prompt(0, "0", 0, job.row), "a", 0, 0)
    return replace(group_for(lease), trajectories=rewarded, unscored=unscored)


def calling(name, **arguments):
    """A tool call as Qwen 2.5 writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def results(trajectory):
    return [message["content"] for message in trajectory.messages if message["role"] == "tool"]
