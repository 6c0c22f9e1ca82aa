import json
import random
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import redis as redis_py

from tests.support import tiny
from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, tiny_settings
from tests.support.tasks import ROWS, Chatter


class Uneven(Chatter):
    def __init__(self, row):
        super().__init__(row, turns=random.randint(1, 3))


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_memory_and_disk_stay_flat_over_a_thousand_steps(tmp_path, start):
    # A real vocabulary makes logits of many megabytes, in sizes that vary, and those are what fragments a heap.
    model = tiny.save_model(tmp_path / "model", vocab_size=49152)
    tokenizer = json.loads((tmp_path / "model" / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words |= {f"{n}{'abc'[: n % 4]}x": n for n in range(len(words), 49152)}
    (tmp_path / "model" / "tokenizer.json").write_text(json.dumps(tokenizer))
    changes = {
        "env.name": f"{__name__}:Uneven",
        "trainer.steps": 1200,
        "trainer.lr": 1e-5,
        f"{ASYNC}.max_staleness_steps": 2,
        "engine.cache_tokens": 4096,
    }
    settings = tiny_settings(model, tmp_path, changes)
    folder, samples = Path(settings["run.dir"]), []
    trainer = start("trainer.main", *as_arguments(settings))
    while trainer.running:
        time.sleep(1)
        with suppress(OSError, psutil.Error, redis_py.RedisError, StopIteration):
            process = psutil.Process(trainer.popen.pid)
            worker = next(child for child in process.children() if child.name().startswith("python"))
            with redis_py.from_url((folder / "redis.url").read_text().strip()) as client:
                sample = {"redis": client.info()["used_memory"] / 1e6}
            sample |= {"trainer": process.memory_info().rss / 1e6, "worker": worker.memory_info().rss / 1e6}
            sample |= {name: megabytes(folder / name) for name in ("weights", "checkpoints")}
            samples.append((len(lines(settings, "metrics")), sample))
    trainer.wait()
    assert_accounted(settings, ROWS)
    for name in samples[0][1]:
        early, middle, late = (
            sorted(values := [sample[name] for step, sample in samples if first <= step < first + 150])[
                len(values) // 2
            ]
            for first in (150, 550, 1000)
        )
        print(f"\n{name}: {early:.1f}, {middle:.1f} and {late:.1f} MB from steps 150, 550 and 1000", end="")
        # The trainer's figure swings by a third between two trims of its heap, so its median is less steady.
        assert late < (1.1 * min(early, middle) if name == "trainer" else 1.05 * middle + 0.2)
