"""A checkpoint holds training only while it is copied to the host."""

import threading
from pathlib import Path

import pytest

from tests.rollout.weights.published import assert_same_weights
from tests.support.runs import run_here, tiny_settings
from trainer.learner import host_memory, snapshot
from trainer.learner.learner_group import LearnerGroup
from trainer.run_folder import checkpoints
from trainer.run_folder.versions import published, version_path


@pytest.mark.parametrize("room_for_a_copy", [True, False])
async def test_a_checkpoint_has_its_own_steps_weights_however_late_it_is_written(
    model, tmp_path, redis, monkeypatch, room_for_a_copy
):
    order, trained_on, update, write = [], threading.Event(), LearnerGroup.update, snapshot.Snapshot.write

    def noted_update(self, step):
        norm = update(self, step)
        order.append(step)
        if step == 3:
            trained_on.set()
        return norm

    def late_write(self, folder):
        trained_on.wait(60 if room_for_a_copy else 1)
        order.append("written")
        return write(self, folder)

    monkeypatch.setattr(LearnerGroup, "update", noted_update)
    monkeypatch.setattr(snapshot.Snapshot, "write", late_write)
    if not room_for_a_copy:
        monkeypatch.setattr(snapshot, "free_memory", lambda: 0)
    changes = {"trainer.checkpoint_every": 2, "trainer.steps": 3, "run.audit": True}
    settings = tiny_settings(model, tmp_path, changes)
    await run_here(settings, redis)
    assert order == ([1, 2, 3, "written", "written"] if room_for_a_copy else [1, 2, "written", 3, "written"])
    folder = Path(settings["run.dir"])
    (lineage,) = {lineage for lineage, _ in published(folder)}
    assert_same_weights(version_path(folder, lineage, 2), checkpoints.path_of(folder, 2) / checkpoints.MODEL)


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", {"memory.max": "5000", "memory.stat": "anon 1000\nfile 3000"}),
        (
            "7:memory:/job/step",
            "memory/job",
            {"memory.limit_in_bytes": "5000", "memory.stat": "total_rss 1000"},
        ),
    ],
)
def test_the_room_for_a_copy_is_held_to_a_containers_limit(tmp_path, monkeypatch, membership, folder, files):
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text(membership)
    assert host_memory.free_memory() > 10**6
    (tmp_path / folder).mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / folder / name).write_text(text)
    assert host_memory.free_memory() == 4000
