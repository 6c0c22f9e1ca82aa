import os

import pytest

from rollout.model import cores as core_count
from trainer.config.parse import build
from trainer.launch import cpu_threads


@pytest.mark.parametrize(
    ("quota", "cores"),
    [(None, 16), ("max 100000", 16), ("250000 100000", 3), ("1000 100000", 1), ("6400000 100000", 16)],
)
def test_a_container_uses_no_more_cores_than_its_quota(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.setattr(core_count, "CPU_QUOTA", tmp_path / "cpu.max")
    if quota:
        core_count.CPU_QUOTA.write_text(f"{quota}\n")
    assert core_count.usable_cores() == cores


@pytest.mark.parametrize(("bound", "workers", "shares"), [(0, 2, (16, 8)), (1, 2, (8, 4)), (1, 3, (10, 2))])
def test_cores_are_divided_unless_the_two_sides_take_turns(bound, workers, shares):
    settings = {"generator.workers": workers, "trainer.fully_async.max_staleness_steps": bound}
    assert cpu_threads.divide_cores(build({"model.name": "m"} | settings), workers, 16) == shares
