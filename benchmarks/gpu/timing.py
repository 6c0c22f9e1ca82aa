"""Training, sampling and a whole step on one GPU, each beside its baseline, on Qwen2.5-1.5B's shape.

Training is a forward and backward pass over groups of 8, with the settings that a run would choose. Its
baseline is a padded batch in bfloat16 with SDPA, with logits for the replies alone, at the best micro-batch
size that fits. All rows are equally long, so it wastes nothing on padding. Sampling is beside Hugging Face's
`generate`, and the whole step beside TRL's GRPOTrainer. Each contestant has a process of its own for each part.
Training needs a card of 48 GB or more. On a smaller one, give --only decode.
"""

import argparse
import asyncio
import gc
import json
import random
import statistics
import string
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import pre_tokenizers

from benchmarks.common import in_new_process, report, scratch
from benchmarks.gpu.counts import count_decoding, count_publishing, count_training
from benchmarks.gpu.shapes import QWEN_1_5B, SAMPLES, TINY, as_samples, random_model, random_tokens
from benchmarks.versus_trl import Match, coin, run_ours, run_trl
from buffer.errors import ConfigError
from rollout.engines.base import Request, Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.model.devices import best_device
from rollout.model.models import ATTENTION
from rollout.salt import WeightVersion
from trainer.compute.footprint import footprint
from trainer.config.parse import build
from trainer.distributed.ranks import Ranks
from trainer.launch.gpus import find_gpus
from trainer.launch.placement import place_on_cpu, place_on_gpus
from trainer.learner.learner import Learner
from trainer.losses import LossInputs, ppo
from trainer.prefix_tree.packing import RankBatch, pack_trees
from trainer.settings import TrainerSettings

PARTS = ("train", "decode", "step")
PEAK_TFLOPS = {"H100 80GB HBM3": 989, "H200": 989, "A100": 312}  # dense bfloat16, from NVIDIA's data sheets


@dataclass(frozen=True)
class Sizes:
    shape: dict[str, Any]
    trainings: tuple[tuple[int, int, int, float], ...]  # groups, prompt, reply, and the target
    requests: tuple[int, ...]
    prompts: int  # in a whole step
    prompt: int
    reply: int
    rounds: int = 3


FULL = Sizes(
    QWEN_1_5B,
    ((16, 1024, 64, 5), (2, 4096, 1024, 3), (8, 128, 512, 1.3), (1, 256, 4096, 1.15)),
    (32, 256),
    32,
    128,
    256,
)
SMOKE = Sizes(TINY, ((2, 32, 8, 1),), (8,), 2, 8, 4, rounds=1)


def seconds(work: Callable[[], Any], rounds: int) -> float:
    """The median, after a first round that compiles and allocates."""
    times = []
    for _ in range(1 + rounds):
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def each_case(measure: Callable[..., Any], cases: list[tuple[Any, ...]]) -> list[Any]:
    """One process serves all the cases, because importing and compiling take longer than measuring."""
    results = []
    for case in cases:
        results.append(measure(*case))
        gc.collect()
        torch.cuda.empty_cache()
    return results


def train_padded(sizes: Sizes, groups: int, prompt: int, reply: int) -> dict[str, Any]:
    device, vocabulary = best_device(), sizes.shape["vocab_size"]
    model = random_model(sizes.shape, device, torch.bfloat16, "sdpa")
    tokens = torch.from_numpy(random_tokens(groups, prompt, reply, vocabulary)).long().to(device)
    sampled = -torch.tensor(vocabulary, device=device).log()

    def step(batch: torch.Tensor, rows: int) -> None:
        model.zero_grad()
        for ids in batch.split(rows):
            logits = model(ids[:, :-1], logits_to_keep=reply, use_cache=False).logits
            logprobs = -torch.nn.functional.cross_entropy(
                logits.flatten(0, 1).float(), ids[:, -reply:].flatten(), reduction="none"
            )
            inputs = LossInputs(
                logprobs, sampled, torch.ones_like(logprobs), None, TrainerSettings(), None, {}
            )
            losses, _ = ppo(inputs)
            losses.sum().backward()

    # Two passes are enough to compare the sizes. The second one adds to a gradient, as in a whole batch.
    per_row = {}
    with suppress(torch.OutOfMemoryError):
        for rows in (rows for rows in (1, 2, 4, 8, 16, 32) if rows <= len(tokens)):
            trial = tokens[: 2 * rows]
            per_row[rows] = seconds(partial(step, trial, rows), 1) / len(trial)
    if not per_row:
        raise ConfigError("Even one padded row does not fit in this GPU's memory.")
    torch.cuda.empty_cache()
    best = min(per_row, key=per_row.__getitem__)
    return {
        "baseline_seconds": seconds(partial(step, tokens, best), sizes.rounds),
        "baseline_rows": best,
        "baseline_seconds_per_row": per_row,
    }


def train_ours(sizes: Sizes, groups: int, prompt: int, reply: int, profile: bool) -> dict[str, Any]:
    device, shape, gpus = best_device(), sizes.shape, find_gpus()
    config = build(
        {"model.name": "random", "model.dtype": "bfloat16", "generator.workers": 0}
        | {
            "generator.max_context_tokens": prompt + reply,
            "trainer.compute_dtype": "bfloat16",
            "trainer.kernels": "fused",
        }
    )
    model = random_model(shape, device, torch.float32, ATTENTION)
    config, _ = place_on_gpus(config, gpus, footprint(model, config, 1)) if gpus else place_on_cpu(config)
    learner = Learner(model, config.trainer, 1.0, ranks=Ranks(device))
    samples = as_samples(
        random_tokens(groups, prompt, reply, shape["vocab_size"]), reply, shape["vocab_size"]
    )

    def step() -> None:
        model.zero_grad()
        budget = learner.micro_batch_tokens
        learner.backward(RankBatch(pack_trees(samples, budget), budget=budget))

    taken = seconds(step, sizes.rounds)
    if profile:
        with torch.profiler.profile() as profiler:
            step()
        print(profiler.key_averages().table(sort_by="self_device_time_total", row_limit=25))

    # Each distinct token counts once: 6 operations for each weight that it meets, and 12 for each value it attends to.
    (tree,), head = pack_trees(samples, 10**9), shape["vocab_size"] * shape["hidden_size"]
    attended = int((tree.positions + 1).sum()) * shape["hidden_size"] * shape["num_hidden_layers"]
    operations = 6 * (model.num_parameters() - head) * len(tree.tokens) + 6 * head * len(set(tree.predictors))
    return {
        "seconds": taken,
        "tflops": (operations + 12 * attended) / taken / 1e12,
        "fused": learner.sharded_model.fused,
        "compiled": learner.sharded_model.compiled,
        "recomputes": learner.sharded_model.recomputes,
        "micro_batch_tokens": learner.micro_batch_tokens,
    }


def decode_generate(sizes: Sizes, path: str, requests: int) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16).to(best_device())
    ids = torch.from_numpy(random_tokens(requests // SAMPLES, sizes.prompt, 0, sizes.shape["vocab_size"]))
    ids = ids.long().to(model.device)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": sizes.reply, "eos_token_id": None}
    return seconds(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options), sizes.rounds)


def decode_ours(sizes: Sizes, path: str, requests: int) -> dict[str, Any]:
    prompts = random_tokens(requests // SAMPLES, sizes.prompt, 0, sizes.shape["vocab_size"]).tolist()
    engine = EmbeddedEngine("bfloat16", sizes.prompt + sizes.reply, None, kernels="fused")

    async def generate() -> None:
        salt = str(time.time_ns())  # nothing is cached from the round before
        asked = (Request(tokens=p, max_tokens=sizes.reply, salt=salt, seed=n) for n, p in enumerate(prompts))
        await asyncio.gather(*map(engine.generate, asked))

    with asyncio.Runner() as loop:
        loop.run(engine.sync(Update(WeightVersion("bench", "a", 0), path)))
        taken = seconds(lambda: loop.run(generate()), sizes.rounds)
        warning = loop.run(engine.status()).warning
        loop.run(engine.close())
    return {"seconds": taken, "warning": warning}


def save_model(sizes: Sizes, folder: Path) -> None:
    """With prompts for a whole step, and a tokenizer of Qwen's kind in which each letter is one token."""
    random_model(sizes.shape, best_device(), torch.bfloat16, "sdpa").save_pretrained(folder)
    tokens = ["<|pad|>", "<|start|>", "<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"w{n}" for n in range(len(tokens), sizes.shape["vocab_size"])]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: n for n, token in enumerate(tokens)}, merges=[], pad_token="<|pad|>"
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    texts = ("".join(random.Random(n).choices(string.ascii_letters, k=sizes.prompt)) for n in range(512))
    rows = ({"prompt": [{"role": "user", "content": text}], "answer": "0"} for text in texts)
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))


Result = tuple[str, str, dict[str, Any]]
"""A measurement's name, its summary, and its figures."""


def measure_training(sizes: Sizes, peak: float | None, profile: bool) -> Iterator[Result]:
    cases = [(sizes, *case) for *case, _ in sizes.trainings]
    all_ours = in_new_process(each_case, partial(train_ours, profile=profile), cases)
    all_padded = in_new_process(each_case, train_padded, cases)
    for (_, prompt, reply, target), ours, padded in zip(sizes.trainings, all_ours, all_padded, strict=True):
        of_peak = f", {ours['tflops'] / peak:.0%} of peak" if peak else ""
        summary = (
            f"{ours['seconds']:.3f} s, {padded['baseline_seconds'] / ours['seconds']:.2f} times a padded batch "
            f"(target {target}), {ours['tflops']:.0f} TFLOP/s{of_peak}"
        )
        yield f"train {prompt} + {reply}", summary, ours | padded


def measure_decoding(sizes: Sizes, model: Path) -> Iterator[Result]:
    cases = [(sizes, str(model), requests) for requests in sizes.requests]
    sides = [in_new_process(each_case, side, cases) for side in (decode_ours, decode_generate)]
    for requests, ours, theirs in zip(sizes.requests, *sides, strict=True):
        rate, ratio = requests * sizes.reply / ours["seconds"], theirs / ours["seconds"]
        summary = f"{rate:.0f} tokens/s, {ratio:.2f} times generate (target 3)"
        yield f"decode {requests} requests", summary, ours | {"baseline_seconds": theirs}


def measure_step(sizes: Sizes, model: Path, folder: Path) -> Result:
    context = sizes.prompt + sizes.reply + 8
    task = "benchmarks.versus_trl:coin"
    match = Match(str(model), task, coin, sizes.prompts, sizes.reply, 1e-6, context, bfloat16=True)
    data, steps, micro_batch = model / "rows.jsonl", 1 + sizes.rounds, min(32, sizes.prompts * SAMPLES)
    runs = (
        run_ours(folder, data, steps, 0, match),
        in_new_process(run_trl, folder, data, steps, micro_batch, 0, match),
    )
    every_step = [[taken for taken, _ in run] for run in runs]
    ours, theirs = (statistics.median(taken[1:]) for taken in every_step)
    summary = f"{ours:.2f} s, {theirs / ours:.2f} times TRL's GRPOTrainer (target 3)"
    return "step", summary, {"seconds": ours, "baseline_seconds": theirs, "every_step": every_step}


def measure(sizes: Sizes, parts: list[str], peak: float | None, profile: bool) -> Iterator[Result]:
    if "train" in parts:
        yield from measure_training(sizes, peak, profile)
    with scratch() as folder:
        if {"decode", "step"} & set(parts):
            in_new_process(save_model, sizes, model := folder / "model")
        if "decode" in parts:
            yield from measure_decoding(sizes, model)
        if "step" in parts:
            yield measure_step(sizes, model, folder)


def counts(shape: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
    cases = {
        f"train {groups} x 8 x ({prompt} + {reply})": count_training(shape, groups, prompt, reply)
        for groups, prompt, reply in ((8, 1024, 64), (1, 4096, 1024), (4, 128, 512))
    } | {f"decode {requests} requests": count_decoding(shape, requests) for requests in (8, 256)}
    line = (
        "{}: {operators} operators, {attention_calls_per_layer:g} attention a layer, {read_backs} read-back"
    )
    first, *_, last = cases.values()
    publish = count_publishing(shape)
    lines = [line.format(name, **case) for name, case in cases.items()]
    lines.append("a patch of {tensors} tensors: {read_backs} read-backs".format(**publish))
    return lines, {"train": first, "decode": last, "publish": publish, "counts": cases}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--count", action="store_true", help="only count operators, which needs no GPU")
    parser.add_argument("--json", action="store_true", help="end with a line of JSON")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the measurements to make")
    parser.add_argument(
        "--profile", action="store_true", help="print where our training pass spends its time"
    )
    parser.add_argument(
        "--peak", type=float, metavar="TFLOPS", help="the card's bfloat16 peak, if it is not known"
    )
    parser.add_argument("--smoke", action="store_true", help="tiny sizes on any device, to test this script")
    options = parser.parse_args()
    if not (options.count or options.smoke or torch.cuda.is_available()):
        raise ConfigError("There is no GPU to measure. --count needs none.")
    sizes = SMOKE if options.smoke else FULL
    lines, raw = counts(sizes.shape) if options.count or options.smoke else ([], {})
    if not options.count:
        card = in_new_process(torch.cuda.get_device_name) if torch.cuda.is_available() else "CPU"
        peak = options.peak or next((peak for name, peak in PEAK_TFLOPS.items() if name in card), None)
        lines.append(f"on {card}, with torch {torch.__version__}:")
        raw["measured"] = {}
        for name, summary, figures in measure(sizes, options.only, peak, options.profile):
            print(name, figures, flush=True)  # a later part may fail, or be interrupted
            lines.append(f"{name}: {summary}")
            raw["measured"][name] = figures
    report("gpu", lines, raw)
    if options.json:
        print(json.dumps(raw))
