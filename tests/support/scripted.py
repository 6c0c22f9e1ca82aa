"""Plays real episodes against replies that a test dictates."""

import json

import anyio

from buffer.errors import first_error
from buffer.messages import Lease, Prompt
from rollout.engines.base import Completion
from rollout.episodes import Episodes
from rollout.tasks.agent_apis.server import agent_server
from rollout.tasks.processes.remote import open_tasks
from tests.support.rig import worker_spec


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
    try:
        async with agent_server(warn), open_tasks(spec.env, ".", warn) as tasks:
            return await Episodes("run", spec, chat, tasks, engine, warn).play_group(lease, "w", "float32")
    except ExceptionGroup as errors:
        raise first_error(errors) from None


async def play_one(*args, **options):
    return (await play_group(*args, **options)).trajectories[0]


def sampled_text(chat, sequence):
    return chat.decode(sequence.tokens[sequence.sampled()].tolist())
