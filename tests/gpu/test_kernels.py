"""A fast path can pass its self-check and still go unused. These tests look at the kernels that a real card runs."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from benchmarks.gpu.shapes import TINY, as_samples, random_model, random_tokens
from rollout.engines.base import Request
from rollout.engines.embedded.model_runner import ModelRunner
from rollout.engines.embedded.paged_attention import lay_out, paged_attention
from rollout.engines.embedded.scheduler import GPU_LIMITS, Job, Scheduler
from rollout.model.devices import random_tensors, to_device
from rollout.model.models import ATTENTION, AttentionSurvey, Layer, plain_attention
from tests.support import simulated_gpu
from trainer.distributed.ranks import Ranks
from trainer.learner.learner import Learner
from trainer.prefix_tree.packing import RankBatch, pack_trees
from trainer.settings import TrainerSettings

real_card = pytest.mark.skipif(simulated_gpu.is_active(), reason="the simulated GPU has no real kernels")

CUDA = torch.device("cuda")
LAYERS, VOCABULARY = TINY["num_hidden_layers"], TINY["vocab_size"]


@contextmanager
def profiled():
    """Yields a counter, which afterwards has the names of all operators, CUDA calls and kernels."""
    names = Counter()
    with torch.profiler.profile() as profiler:
        yield names
        torch.cuda.synchronize()
    names.update(event.name for event in profiler.events())


def containing(word, names):
    return sum(count for name, count in names.items() if word in name)


@real_card
def test_passes_of_any_length_run_flash_attention_and_the_compiled_layers():
    torch.compiler.reset()  # what other tests have compiled must not stand in
    model = random_model(TINY, CUDA, torch.float32, ATTENTION)
    learner = Learner(model, TrainerSettings(compute_dtype="bfloat16"), 1.0, ranks=Ranks(CUDA))
    for groups, prompt, reply in ((1, 5, 3), (2, 64, 33), (3, 500, 700)):
        samples = as_samples(random_tokens(groups, prompt, reply, VOCABULARY), reply, VOCABULARY)
        with profiled() as names:
            learner.backward(RankBatch(pack_trees(samples, 10**6)))
        assert containing("flash_fwd", names) >= LAYERS and containing("flash_bwd", names) >= LAYERS
        assert names["aten::silu"] == names["aten::_log_softmax"] == 0
        assert names["aten::rsqrt"] == 1  # the last norm is outside the blocks


@real_card
@torch.inference_mode()
def test_a_decode_step_is_one_graph_that_holds_the_triton_kernel():
    model, survey = random_model(TINY, CUDA, torch.bfloat16, ATTENTION), AttentionSurvey()
    survey.run(model)
    runner, scheduler = ModelRunner(survey, 4096, 64, fused=True), Scheduler(4096, GPU_LIMITS)
    runner.use(model)

    def step(arrived):
        work, sampling = scheduler.schedule(arrived)
        for job, (token, logprob, _) in zip(sampling, runner.step(work, sampling), strict=True):
            job.append(token, logprob, "")

    step([Job(Request(tokens=row.tolist(), max_tokens=9)) for row in random_tokens(2, 16, 4, VOCABULARY)])
    step([])  # this one records the graph
    with profiled() as names:
        step([])
    assert not runner.warning
    assert names["cudaGraphLaunch"] == 1 and names["paged_attention_kernel"] == LAYERS
    assert names["aten::embedding"] == 0


@pytest.mark.parametrize(("requests", "longest"), [(1, 9000), (7, 3000), (100, 700), (512, 200)])
@pytest.mark.parametrize("window", [None, 150])
def test_a_decode_step_attends_rightly_over_long_and_uneven_contexts(requests, longest, window):
    """The self-check has only three requests, and short ones."""
    random, layer = np.random.default_rng(0), Layer(0, None, window, None)
    like = torch.empty(0, device=CUDA, dtype=torch.bfloat16)
    query, keys, values = random_tensors(like, (requests, 12, 128), (longest, 2, 128), (longest, 2, 128))
    paths = [random.permutation(longest)[:length] for length in np.linspace(longest, 1, requests).astype(int)]
    table, blocks = (to_device(array, CUDA) for array in lay_out([(path, 1) for path in paths])[:2])
    output = paged_attention(query, keys, values, table, blocks, 1, 128**-0.5, window or 0, 0.0)
    for ours, q, path in zip(output.float(), query.float(), paths, strict=True):
        right = plain_attention(layer, q[None], keys[path], values[path])[0]
        assert (ours - right).norm() < 0.01 * right.norm()
