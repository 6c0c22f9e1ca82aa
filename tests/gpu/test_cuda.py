"""The trainer and the embedded engine on CUDA, judged against the CPU."""

from pathlib import Path

import pytest
import torch

from rollout.engines.base import Request, Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.model.models import load_model
from rollout.salt import WeightVersion
from tests.support import tiny
from tests.support.runs import as_arguments, tiny_settings
from tests.support.servers import torchrun
from tests.support.sharded import take_steps
from tests.trainer.learner.test_learner import gradient, learner_for, pack, random_groups
from tests.trainer.learner.test_sharding import flat
from trainer.audit import audit
from trainer.distributed.ranks import Ranks
from trainer.learner.learner import Learner
from trainer.learner.learner_group import LearnerGroup
from trainer.settings import TrainerSettings


@pytest.mark.parametrize(
    "changes", [{}, {"trainer.activation_checkpointing": True}, {"trainer.lora.rank": 4}]
)
def test_the_gradient_on_cuda_equals_the_one_on_the_cpu(model, tmp_path, changes):
    for device in ("cpu", "cuda"):
        case = {"settings": {"model.name": model} | changes, "batch": "full", "steps": [1]}
        take_steps(LearnerGroup(Ranks(torch.device(device))), case | {"folder": str(tmp_path / device)})
    ours, theirs = (flat(tmp_path / device, "optimizer", "exp_avg/") for device in ("cuda", "cpu"))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("name", tiny.REVEALING)
def test_flash_attention_and_compiled_layers_pass_their_checks_and_never_wait_for_the_gpu(tmp_path, name):
    path, groups = tiny.save_revealing(tmp_path, name), random_groups(0, longest=300)
    exact = learner_for(path)
    exact.backward(pack(exact, groups))
    settings, ranks = TrainerSettings(compute_dtype="bfloat16"), Ranks(torch.device("cuda"))
    learner = Learner(load_model(path, "float32", packed=True), settings, 1.0, ranks=ranks)
    assert learner.sharded_model.fused and learner.sharded_model.compiled
    packed = pack(learner, groups)
    learner.backward(packed)
    assert (gradient(learner.model).cpu() - gradient(exact.model)).norm() < 0.3 * gradient(exact.model).norm()
    if "experts" not in name:  # before Hopper, PyTorch's grouped product reads the experts' loads back
        torch.cuda.set_sync_debug_mode("error")
        try:
            learner.sharded_model.logprobs(packed.trees[0], 1.0).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("dtype", "noise"), [("float32", 1e-4), ("bfloat16", 0.15)])
async def test_the_embedded_engine_on_cuda_follows_versions_and_reuses_kv(versions, dtype, noise):
    engine, prompt, before = (
        EmbeddedEngine(dtype, 512, 4096),
        list(range(3, 203)),
        torch.cuda.memory_allocated(),
    )
    for version, path in enumerate(versions):
        await engine.sync(Update(WeightVersion("run", "a", version), path))
        for cached in (0, len(prompt) - 1):
            reply = await engine.generate(Request(tokens=prompt, max_tokens=16, salt=f"v{version}"))
            assert reply.cached_tokens == cached and tiny.gaps(path, prompt, reply).mean() < noise
    assert torch.cuda.memory_allocated() > before
    status = await engine.status()
    assert "fused attention" in status.note and not status.warning
    await engine.close()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two real GPUs")
def test_two_ranks_train_over_nccl(model, tmp_path, start):
    settings = tiny_settings(model, tmp_path, {"run.audit": True})
    assert "over 2 ranks" in start(*torchrun(2, "trainer.main", *as_arguments(settings))).wait()
    assert audit(Path(settings["run.dir"]))["ok"]
