"""The size of deltas between real bfloat16 versions at lr 1e-6, and what they do to a sync on vLLM.

A run on the stock task keeps every version. They are then published through a store, and loaded by
turns as a delta and, straight from the run folder, as a full reload.
"""

import argparse
import filecmp
import statistics
import time
from pathlib import Path

import anyio

from benchmarks.common import CORES, MODEL, report, scratch, vllm_server
from rollout.engines.base import Update
from rollout.engines.vllm.api import ServerUser
from rollout.engines.vllm.client import VllmEngine
from rollout.salt import WeightVersion
from rollout.weights.mirror import Mirror
from tests.support.runs import as_arguments
from tests.support.servers import Process
from trainer.weights import versions
from trainer.weights.uploads import Uploads


def train(folder: Path, steps: int) -> list[Path]:
    settings = {
        "run.dir": str(folder / "run"),
        "run.audit": True,
        "model.name": MODEL,
        "model.dtype": "bfloat16",
        "env.name": "stock",
        "generator.max_new_tokens": 10,
        "trainer.steps": steps,
        "trainer.batch_size": 2,
        "trainer.lr": 1e-6,
    }
    Process.module("trainer.main", *as_arguments(settings), log=folder / "log", OMP_NUM_THREADS=CORES).wait(
        seconds=3600
    )
    return [versions.version_path(folder / "run", *version) for version in versions.published(folder / "run")]


async def syncs(url: str, paths: list[Path], store: str) -> dict[str, list[tuple[float, float]]]:
    """The pause and the whole call, for each version after the first."""
    engine, count = VllmEngine(url, ServerUser("bench", "bench", "w", 60)), iter(range(10**6))
    seconds: dict[str, list[tuple[float, float]]] = {"delta": [], "full reload": []}
    for path in paths:
        for name, location in zip(seconds, (f"{store}/{path.name}", str(path)), strict=True):
            began = time.perf_counter()
            synced = await engine.sync(Update(WeightVersion("bench", "a", next(count)), location))
            seconds[name].append((synced.paused_seconds, time.perf_counter() - began))
    await engine.close()
    return {name: values[1:] for name, values in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    with scratch() as folder:
        paths, mirror = train(folder, parser.parse_args().steps), Mirror()
        uploads, sizes, publishing = Uploads(f"file://{folder}/store", 256), [], []
        for path in paths:
            began = time.perf_counter()
            sizes.append(uploads.put_version(path))
            publishing.append(time.perf_counter() - began)
            rebuilt = Path(mirror.fetch(f"{uploads.url}/{path.name}"))
            assert all(filecmp.cmp(file, rebuilt / file.name, False) for file in path.glob("*.safetensors"))
        with vllm_server(MODEL, folder, "--dtype", "bfloat16") as server:
            seconds = anyio.run(syncs, server.url, paths, uploads.url)
    full, *deltas = sizes
    rows = [
        f"full copy: {full / 1e6:.0f} MB; deltas, all rebuilt bit for bit: {[round(d / 1e6, 2) for d in deltas]} MB",
        f"the largest is {full / max(deltas):.0f} times smaller, and takes {max(publishing[1:]):.2f} s to make",
    ]
    for name, pairs in seconds.items():
        pause, whole = map(statistics.median, zip(*pairs, strict=True))
        rows.append(f"{name}: paused {pause:.2f} s, of {whole:.2f} s for the whole sync")
    report("deltas", rows, {"bytes": sizes, "seconds": seconds})


if __name__ == "__main__":
    main()
