"""What the trainer and the embedded engine really hold on the GPU, beside what is planned for them."""

import gc

import numpy as np
import pytest
import torch

from benchmarks.gpu.shapes import TINY, as_samples, random_model
from rollout.engines.base import Request, Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.model.models import ATTENTION, Layer
from rollout.salt import WeightVersion
from tests.rollout.weights.published import Published
from trainer.compute.footprint import footprint
from trainer.config.parse import build
from trainer.distributed.ranks import Ranks
from trainer.launch.gpus import find_gpus
from trainer.learner.learner import Learner
from trainer.prefix_tree import fused_attention
from trainer.prefix_tree.packing import RankBatch, pack_trees, tree_of

CUDA = torch.device("cuda")


def peak_of(work):
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    "texts",
    [
        [[*range(400), 1000 + reply, 7, 7] for reply in range(48)],
        [[*range(8 * turn), 1000 + turn, 7, 7] for turn in range(1, 51)],
    ],
    ids=["many replies on a long prompt", "many turns whose reasoning is dropped"],
)
def test_gathered_keys_take_memory_by_the_trees_size(monkeypatch, texts):
    tree = tree_of(*texts)
    inputs = torch.randn(3, len(tree.tokens), 2, 64, device=CUDA, dtype=torch.bfloat16, requires_grad=True)

    def attend():
        inputs.grad = None
        backend = fused_attention.FusedTreeAttention(tree, CUDA)
        backend.attend(Layer(0, None, None, None), *inputs).sum().backward()

    bounded, gradient = peak_of(attend), inputs.grad
    monkeypatch.setattr(fused_attention, "STORED_KEYS", 1000)
    assert bounded < 10 * inputs.nbytes < peak_of(attend) / 2
    assert (gradient - inputs.grad).norm() < 0.01 * gradient.norm()


def test_each_recomputed_layer_lowers_the_peak_and_the_estimate_covers_it(simulated):
    """A real card also counts its libraries' workspaces, which are large beside so small a model."""
    shape, peaks = TINY | {"num_hidden_layers": 4, "vocab_size": 128}, []
    for recomputed in (0, 1, 2, 4):
        config = build(
            {"model.name": "m", "model.dtype": "bfloat16", "trainer.compute_dtype": "bfloat16"}
            | {"trainer.activation_checkpointing": recomputed, "trainer.compile": False}
        )
        model = random_model(shape, torch.device("cpu"), torch.float32, ATTENTION)
        needs, learner = footprint(model, config, 1), Learner(model, config.trainer, 1.0, ranks=Ranks(CUDA))
        batch = RankBatch(pack_trees(as_samples(np.arange(1001, dtype=np.int32)[None] % 64, 8, 64), 2048))
        peaks.append(peak_of(lambda: learner.backward(batch)))  # noqa: B023
        assert 0.3 < (peaks[-1] - needs.gradients) / (1000 * needs.token(recomputed)) < 1
    assert peaks == sorted(set(peaks), reverse=True)


@pytest.mark.parametrize("changes", [{}, {"trainer.lora.rank": 4}], ids=["patch", "lora"])
async def test_a_sleeping_engine_holds_nothing_and_the_next_version_wakes_it(model, tmp_path, changes):
    paths = Published(model, tmp_path, changes).add(2).paths
    request = Request(tokens=list(range(3, 60)), max_tokens=8, salt="same")

    async def second_version(sleep):
        engine = EmbeddedEngine("bfloat16", 128, 4096)
        await engine.sync(Update(WeightVersion("run", "a", 0), paths[0]))
        await engine.generate(request)
        awake = torch.cuda.memory_allocated()
        if sleep:
            await engine.sleep()
            assert (await engine.status()).asleep
            weights = sum(weight.nbytes for weight in engine._model.parameters())
            assert awake - torch.cuda.memory_allocated() > weights + 4096 * 2 * key_bytes(engine._model)
        synced = await engine.sync(Update(WeightVersion("run", "a", 1), paths[1], last_flush=1))
        assert not synced.repaired and not (await engine.status()).asleep
        reply = await engine.generate(request)
        assert engine._model.device.type == "cuda" and not (await engine.status()).warning
        await engine.close()
        return reply

    assert await second_version(sleep=True) == await second_version(sleep=False)


def key_bytes(model):
    return model.config.num_hidden_layers * model.model.layers[0].self_attn.k_proj.out_features * 2


def test_a_gpu_that_another_program_uses_is_not_counted_as_free(simulated, monkeypatch):
    monkeypatch.setenv("SIMULATED_GPU_COUNT", "4")
    monkeypatch.setenv("SIMULATED_GPU_TAKEN_GB", "0,0.5,30,0")
    assert (find_gpus().count, find_gpus().taken) == (4, {2})
