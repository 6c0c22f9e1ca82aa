"""What the benchmarks share."""

import json
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollout.model.cores import usable_cores
from tests.support.servers import ROOT, RedisServer, VllmServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = str(usable_cores())
RESULTS = ROOT / "runs" / "bench"


def alternate(contestants: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Take turns, so that a slow spell of the machine falls on all alike."""
    results: dict[str, list[Any]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, measure in contestants.items():
            results[name].append(measure())
    return results


def medians(results: dict[str, list[Any]], key: str | None = None) -> dict[str, float]:
    return {name: statistics.median(r[key] if key else r for r in runs) for name, runs in results.items()}


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def report(name: str, lines: list[str], raw: Any) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(raw, indent=1))
    print(f"\n{name}", *lines, sep="\n  ", flush=True)


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="saltstream-bench-") as folder:
        yield Path(folder)


@contextmanager
def redis_server(folder: Path) -> Iterator[RedisServer]:
    server = RedisServer(folder)
    try:
        yield server
    finally:
        server.stop()


@contextmanager
def vllm_server(model: str, folder: Path, *flags: str, threads: str = CORES) -> Iterator[VllmServer]:
    server = VllmServer(model, folder, "--max-model-len", "2048", *flags, OMP_NUM_THREADS=threads)
    try:
        yield server.ready()
    finally:
        server.stop()
