"""How long the checks after a sync take while vLLM has a long queue, beside checks that are not urgent.

A real worker plays 64 episodes on a server that runs 8 at a time. When the first two groups are done, this script
publishes the same weights again as version 1. The checks' time is the worker's own figure for the probe and the check
of the cache. The queue's time runs from the end of the load until the last episode ends. `engine.timeout_s` is far
shorter than that. In the baseline, the checks of version 1 are sent as ordinary requests.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import anyio
import msgspec
import torch
from huggingface_hub import snapshot_download

from benchmarks.common import MODEL, alternate, medians, redis_server, report, scratch, vllm_server
from buffer.messages import Probe, Weights
from rollout.engines.base import Request, Synced, Update
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine
from tests.support import tiny
from tests.support.rig import eventually, open_rig, rules

SEATS, STEPS, BATCH, SAMPLES = 8, 4, 2, 8
TIMEOUT_SECONDS = 15


class Timed(VllmEngine):
    def __init__(self, url: str, urgent: bool) -> None:
        super().__init__(url, ServerUser("run", "bench", "w", 10))
        self.urgent = urgent
        self.loaded_at = self.last_episode_at = 0.0

    async def sync(self, update: Update) -> Synced:
        synced = await super().sync(update)
        if update.version.number == 1:
            self.loaded_at = time.monotonic()
        return synced

    async def _generate(self, request: Request, **extra: int):
        if request.urgent:
            # Version 0 is checked at once on both sides, or the baseline's queue would be gone before version 1.
            urgent = self.urgent or not self.loaded_at
            return await super()._generate(msgspec.structs.replace(request, urgent=urgent), **extra)
        reply = await super()._generate(request, **extra)
        self.last_episode_at = time.monotonic()
        return reply


async def play(redis_url: str, folder: Path, url: str, first: Weights, tokens: int, urgent: bool) -> dict:
    async with open_rig(
        redis_url,
        folder,
        rules(steps=STEPS, batch_size=BATCH, bound=STEPS - 1),
        seconds=3600,
        weights=first,
        context=2048,
        env={"args": {"turns": 1}},
        engine={"prove_weights": True, "timeout_s": TIMEOUT_SECONDS},
        n_samples_per_prompt=SAMPLES,
        max_new_tokens=tokens,
    ) as rig:
        engine = Timed(url, urgent)
        worker, _ = await rig.add_worker(engine)
        await rig.consumer.next_batch()
        before = worker.report.probe_seconds
        await rig.consumer.publish(msgspec.structs.replace(first, version=1))
        await eventually(
            lambda: rig.failures or (worker.report.version == 1 and worker.report.groups == STEPS * BATCH)
        )
        assert not rig.failures, rig.failures
        return {
            "checks": worker.report.probe_seconds - before,
            "queue": engine.last_episode_at - engine.loaded_at,
            "handed_back": (await rig.counts()).get("returned", 0),
        }


def measure(url: str, path: str, probe: Probe, tokens: int, urgent: bool) -> dict:
    # A later lineage makes the server go back to version 0.
    first = Weights(str(time.time_ns()), 0, path, probe=probe)
    with scratch() as folder, redis_server(folder) as redis:
        return anyio.run(play, redis.url, folder, url, first, tokens, urgent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens", type=int, default=56, help="in each episode. Raise it if the queue is under 30 s"
    )
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    path, text = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]), list(range(100, 124))
    with torch.no_grad():
        probe = Probe(text, tiny.plain_logprobs(tiny.plain_model(path), text).tolist())
    with scratch() as folder, vllm_server(MODEL, folder, "--max-num-seqs", str(SEATS)) as server:
        run = partial(measure, server.url, path, probe, options.tokens)
        raw = alternate({"urgent": partial(run, True), "not urgent": partial(run, False)}, options.rounds)
    checks, queue = medians(raw, "checks"), medians(raw, "queue")
    rows = [
        f"{name}: checks {checks[name]:.2f} s, queue {queue[name]:.1f} s ({checks[name] / queue[name]:.1%}), "
        f"{sum(one['handed_back'] for one in runs)} groups handed back"
        for name, runs in raw.items()
    ]
    report("queued_checks", rows, raw)


if __name__ == "__main__":
    main()
