"""Counts what a GPU would be asked to do, by running the GPU's code on PyTorch's `meta` device.

Tensors there have no values, so every read-back has to pass through the counter, which makes its values up.
Views count as operators. Compiled layers and CUDA graphs, which a GPU adds, only lower the numbers.
"""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import scratch
from benchmarks.gpu.shapes import SAMPLES, as_samples, random_model, random_tokens
from rollout.engines.base import Request
from rollout.engines.embedded.model_runner import ModelRunner
from rollout.engines.embedded.scheduler import GPU_LIMITS, Job, Scheduler
from rollout.model.models import ATTENTION, AttentionSurvey
from trainer.distributed.ranks import Ranks
from trainer.learner.learner import Learner
from trainer.prefix_tree.packing import RankBatch, pack_trees
from trainer.publish.changes import Changes
from trainer.settings import TrainerSettings

META = torch.device("meta")


class Counting(TorchDispatchMode):
    def __init__(self, answer: int = 0) -> None:
        super().__init__()
        self._answer = answer
        self.calls: Counter[str] = Counter()
        self.read_backs = 0

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), options: Any = None) -> Any:
        name, options = operator.overloadpacket.__name__, options or {}
        # Some releases of transformers make the rotary angles with an outer product, which is not attention.
        self.calls["outer" if name == "bmm" and args[0].shape[-1] == 1 else name] += 1
        if args and getattr(args[0], "is_meta", False):
            if name == "_local_scalar_dense":
                self.read_backs += 1
                return self._answer
            if name == "_to_copy" and options.get("device", META) != META:
                self.read_backs += 1
                return torch.full(args[0].shape, self._answer, dtype=options.get("dtype", args[0].dtype))
        return operator(
            *args, **options
        )  # one whose result's size depends on values, such as nonzero, raises

    def summary(self, layers: int) -> dict[str, float]:
        attention = sum(
            count
            for name, count in self.calls.items()
            if any(word in name for word in ("attn", "attention", "bmm")) and "backward" not in name
        )
        return {
            "operators": self.calls.total(),
            "attention_calls_per_layer": attention / layers,
            "read_backs": self.read_backs,
        }


def count_training(
    shape: dict[str, Any], groups: int, prompt: int, reply: int, **settings: Any
) -> dict[str, float]:
    """One pass, forward and backward, over all the groups."""
    model = random_model(shape, META, torch.float32, ATTENTION)
    learner = Learner(model, TrainerSettings(compute_dtype="bfloat16", **settings), 1.0, ranks=Ranks(META))
    samples = as_samples(
        random_tokens(groups, prompt, reply, shape["vocab_size"]), reply, shape["vocab_size"]
    )
    packed = RankBatch(pack_trees(samples, 10**9))
    with Counting() as counting:
        learner.backward(packed)
    return counting.summary(shape["num_hidden_layers"])


def count_publishing(shape: dict[str, Any]) -> dict[str, float]:
    """Finding and writing one version's patch."""
    model = random_model(shape, META, torch.float32, ATTENTION)
    learner = Learner(model, TrainerSettings(compute_dtype="bfloat16"), 1.0, ranks=Ranks(META))
    changes = Changes(
        lambda named: named, learner.weights, learner.ranks, learner.sharded_model.rounded_weights()
    )
    with scratch() as folder, Counting(answer=1) as counting:
        changes.find()
        written = changes.write_patch(folder)
    assert written
    return {"tensors": len(learner.weights), "read_backs": counting.read_backs}


@torch.no_grad()
def count_decoding(shape: dict[str, Any], requests: int, kernels: str = "auto") -> dict[str, float]:
    """One step, with sampling, of groups of 8 that have parted ways after a 128-token prompt."""
    model, survey = random_model(shape, META, torch.bfloat16, ATTENTION), AttentionSurvey()
    survey.run(model)
    runner, scheduler = (
        ModelRunner(survey, 2**16, 256, fused=kernels != "portable"),
        Scheduler(2**16, GPU_LIMITS),
    )
    runner.use(model)
    rows = random_tokens(requests // SAMPLES, 128, 4, shape["vocab_size"])
    jobs = [Job(Request(tokens=row.tolist(), max_tokens=9)) for row in rows]
    with Counting():
        runner.step(*scheduler.schedule(jobs))
    for job in jobs:
        job.append(3, 0.0, "")
    work, sampling = scheduler.schedule([])
    assert len(work) == len(sampling) == requests
    with Counting() as counting:
        runner.step(work, sampling)
    return counting.summary(shape["num_hidden_layers"])
