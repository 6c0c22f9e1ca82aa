"""Images on the GPU, with its fused kernels."""

import pytest
import torch

from tests.gpu.test_runs import AHEAD, ON_GPU, assert_trained_and_audited
from tests.rollout.engines.test_images import assert_samples_as_plain
from tests.support.runs import run_here, tiny_settings
from tests.trainer.learner.test_images import assert_same_as_plain
from trainer.distributed.ranks import join

SHAPES = pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """cuDNN would round a tower's first layer to 10 bits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@SHAPES
def test_a_tree_with_images_gives_the_plain_logprobs_and_gradient(vision_model, family):
    assert_same_as_plain(vision_model(family), ranks := join(), compile=False)
    assert ranks.device.type == "cuda"


@SHAPES
async def test_the_engine_samples_with_images(vision_model, family):
    await assert_samples_as_plain(vision_model(family))


async def test_a_run_with_images_passes_the_audit(vision_model, tmp_path, redis):
    changes = ON_GPU | AHEAD | {"env.name": "tests.support.tasks:Looker", "trainer.lr": 1e-6}
    await run_here(settings := tiny_settings(vision_model("qwen3_vl"), tmp_path, changes), redis)
    assert_trained_and_audited(settings)
