"""Patches and checkpoints leave the GPU without waiting for the next backward pass."""

from pathlib import Path

import pytest
import torch

from rollout.engines.base import Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.model.weights.mirror import Mirror
from rollout.salt import WeightVersion
from tests.rollout.weights.published import Published
from tests.support import simulated_gpu
from trainer.distributed.ranks import Ranks


@pytest.fixture(params=["bfloat16", "float32"])
def published(request, model, tmp_path):
    """In bfloat16 the working copy holds the last version. In float32 there is none, and it is kept apart."""
    return Published(model, tmp_path, {"trainer.compute_dtype": request.param}, Ranks(torch.device("cuda")))


async def test_patches_made_on_cuda_are_applied_there_exactly(published):
    published.add(3)
    assert [any(Path(path).glob("*.safetensors")) for path in published.paths] == [True, False, False]
    mirror, engine = Mirror(), EmbeddedEngine("bfloat16", 64, 64)
    published.assert_is(2, mirror.fetch(published.paths[2]).whole)
    for version, path in enumerate(published.paths):
        assert not (await engine.sync(Update(WeightVersion("run", "a", version), path))).repaired
    masters, served = published.learners._learner.model.state_dict(), engine._model.state_dict()
    assert [name for name in masters if not torch.equal(masters[name].bfloat16(), served[name])] == []
    await engine.close()


def test_nothing_that_is_written_waits_on_the_stream_that_trains(simulated, published, tmp_path):
    learners = published.add(1).learners
    for weight in learners._learner._trained:
        weight.grad = torch.randn_like(weight)
    with simulated_gpu.waits() as updating:
        learners.update(1)
    with simulated_gpu.waits() as patching:
        assert learners.save_patch(tmp_path)
    assert len(updating + patching) <= 8 < len(learners._learner.weights)
    with simulated_gpu.waits() as copying:
        learners.save_weights(tmp_path / "whole", "bfloat16")
        assert learners.snapshot(copy=True)
    assert patching and copying
    assert {wait.stream for wait in patching + copying}.isdisjoint({None, torch.cuda.default_stream()})
    with simulated_gpu.waits() as writing:
        learners.save_snapshot(tmp_path / "checkpoint")
    assert writing == []
