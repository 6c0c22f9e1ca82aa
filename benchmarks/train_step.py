"""Forward and backward over a prefix tree, beside a padded Hugging Face batch.

The model is SmolLM2-135M cut to its first `--layers`, so that the baseline fits in memory. One case has
Qwen3.5-0.8B's shape instead, cut to one period of its layers: three of linear attention, and one of full. The baseline
computes logits for the replies alone and gets our allocator setting. It is also run with
our oneDNN linear layers, to show the tree's own part. Each measurement has a process
of its own; its time is that of a second pass, and its memory the process's peak.
"""

import argparse
import resource
import time
from functools import partial

from benchmarks.common import MODEL, alternate, in_new_process, medians, report
from rollout.model.allocator import keep_freed_memory

SAMPLES = 8
QWEN3_5 = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "vocab_size": 248320 * 4 // 24,  # cut as the layers are, so that the head keeps its share of the work
    "tie_word_embeddings": True,
}


def measure(
    layers: int,
    side: str,
    groups: int,
    shared: int,
    own: int,
    reply: int,
    budget: int = 2048,
    hybrid: bool = False,
) -> dict[str, float]:
    keep_freed_memory()
    import numpy as np
    import torch
    import transformers

    from benchmarks.gpu.shapes import as_samples
    from rollout.model.cpu_linear import speed_up_training
    from rollout.model.models import ATTENTION
    from trainer.learner.learner import Learner
    from trainer.losses import LossInputs, ppo
    from trainer.prefix_tree.packing import RankBatch, pack_trees
    from trainer.settings import TrainerSettings

    rng, settings, length = np.random.default_rng(0), TrainerSettings(), shared + own + reply
    tokens = rng.integers(3, 41000, (groups, SAMPLES, length), np.int32)
    tokens[:, :, :shared] = tokens[:, :1, :shared]
    tokens = tokens.reshape(-1, length)
    advantages = np.resize(np.float32([1, -1]), len(tokens))
    vocabulary = 49152
    sampled = np.full(reply, -np.log(vocabulary), np.float32)
    if hybrid:
        config = transformers.Qwen3_5TextConfig(**QWEN3_5)
    else:
        config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=layers)
    attention = ATTENTION if side == "tree" else "sdpa"
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation=attention
    )

    def padded() -> None:
        ids = torch.from_numpy(tokens).long()
        logits = model(ids[:, :-1], logits_to_keep=reply, use_cache=False).logits
        logprobs = logits.log_softmax(-1).gather(2, ids[:, -reply:, None])[..., 0]
        losses, _ = ppo(
            LossInputs(
                logprobs,
                torch.from_numpy(sampled),
                torch.from_numpy(advantages)[:, None],
                None,
                settings,
                None,
                {},
            )
        )
        losses.mean().backward()

    def tree() -> None:
        learner.backward(RankBatch(pack_trees(as_samples(tokens, reply, vocabulary), budget)))

    if side == "tree":
        learner = Learner(model, settings, 1.0)
        assert learner.sharded_model.shares_prefixes
    elif side != "padded":
        speed_up_training(model)
    for _ in range(2):
        model.zero_grad()
        began = time.perf_counter()
        (tree if side == "tree" else padded)()
    return {
        "seconds": time.perf_counter() - began,
        "gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }


def three_ways(*shape: int) -> dict[str, tuple]:
    return {side: (side, 1, *shape) for side in ("padded", "padded with our kernels", "tree")}


CASES = {
    "8 replies of 64 tokens on a 1,024-token prompt": three_ways(1024, 0, 64),
    "the same on Qwen3.5's shape": three_ways(1024, 0, 64, 2048, True),
    "nothing shared, 8 x 256 tokens, half of them replies": three_ways(0, 128, 128),
    "ten times the tokens": {f"{n} groups": ("tree", n, 256, 0, 32, 512) for n in (20, 2)},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=10, help="all 30 need about 16 GB")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--case", default="", help="run only the cases with this in their title")
    options, rows, raw = parser.parse_args(), [], {}
    for case, sides in CASES.items():
        if options.case not in case:
            continue
        runs = {name: partial(in_new_process, measure, options.layers, *args) for name, args in sides.items()}
        raw[case] = alternate(runs, options.rounds)
        seconds, gb, last = medians(raw[case], "seconds"), medians(raw[case], "gb"), list(sides)[-1]
        rows += [case] + [
            f"  {name}: {seconds[name]:.1f} s ({seconds[name] / seconds[last]:.2f}x), "
            f"{gb[name]:.2f} GB ({gb[name] / gb[last]:.2f}x)"
            for name in sides
        ]
    report("train_step", rows, raw)


if __name__ == "__main__":
    main()
