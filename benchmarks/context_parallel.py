"""The activation memory of one long episode, on one rank and on ranks that share it.

A rank's figure is the most that torch's allocator held during a forward and backward pass, beyond what it held before.
That includes the gradients, so the model is narrow: SmolLM2's shape, with few layers. Nothing is recomputed.
"""

import argparse
import json
import os
from itertools import accumulate
from pathlib import Path

import numpy as np

from benchmarks.common import report, scratch
from tests.support.servers import Process, torchrun

SHAPE = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "head_dim": 64,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}


def measure(folder: Path, tokens: int) -> None:
    """Runs on every rank."""
    import torch

    from buffer.messages import Span, TokenSequence
    from rollout.model.models import load_model
    from trainer.distributed.ranks import join
    from trainer.learner.learner import Learner
    from trainer.prefix_tree.packing import pack_for_ranks
    from trainer.sample import Sample
    from trainer.settings import TrainerSettings

    ranks = join()
    model = load_model(str(folder / "model"), "float32", packed=True)
    learner = Learner(model, TrainerSettings(loss="sft", context_parallel=ranks.size), 1.0, ranks=ranks)
    ids, half = np.random.default_rng(0).integers(3, 300, tokens, np.int32), tokens // 2
    sample = Sample.of(TokenSequence(ids, np.zeros(tokens - half, np.float32), [Span(half, tokens, 0)]))
    [batch] = pack_for_ranks([sample], learner.limits)
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        learner.backward(batch)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    (folder / f"{ranks.size}-{ranks.rank}.json").write_text(json.dumps(peak))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.folder:
        measure(options.folder, options.tokens)
        os._exit(0)  # Gloo's threads can abort an ordinary exit

    from tests.support import tiny

    results = {}
    with scratch() as folder:
        shape = SHAPE | {"num_hidden_layers": options.layers, "max_position_embeddings": options.tokens}
        tiny.save_model(folder / "model", **shape)
        for ranks in (1, 2):
            arguments = torchrun(
                ranks, "benchmarks.context_parallel", "--folder", folder, "--tokens", options.tokens
            )
            Process.module(*arguments, log=folder / "log", CUDA_VISIBLE_DEVICES="").wait(seconds=3600)
            results[ranks] = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{ranks}-*.json"))]
    [alone] = results[1]
    rows = [
        f"Rank {rank} of {ranks}: {peak / 2**20:,.0f} MiB, {peak / alone:.2f} of one rank's"
        for ranks, each in results.items()
        for rank, peak in enumerate(each)
    ]
    report("context_parallel", rows, results)


if __name__ == "__main__":
    main()
