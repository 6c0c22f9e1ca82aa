"""Takes steps on fixed batches, alone or under torchrun: `python -m tests.support.sharded CASES.json`."""

import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from msgspec.structs import replace

from buffer.messages import Kept
from tests.support.servers import Process, torchrun
from tests.support.tiny_vision import chat_of
from tests.trainer.learner.test_images import FILES, samples_with_images
from tests.trainer.learner.test_learner import random_groups
from trainer.algorithms.steps import Annotator
from trainer.config.parse import build
from trainer.distributed import tensor_files
from trainer.distributed.ranks import join
from trainer.learner.learner_group import LearnerGroup
from trainer.prefix_tree import tiled_attention
from trainer.prefix_tree.packing import pack_for_ranks
from trainer.publish.publisher import Publisher
from trainer.run_folder.folder import RunFolder


def batch(kind, step):
    """The last of the random groups has equal rewards."""
    groups = random_groups(step)
    if kind == "top-k":
        return [
            replace(group, trajectories=list(map(_drawn_from_few, group.trajectories))) for group in groups
        ]
    return {"full": groups, "flat": groups[-1:], "one sample": [_first_only(groups[0])]}[kind]


def _drawn_from_few(trajectory):
    [sequence] = trajectory.sequences
    among = [[token, *range(20, 21 + n % 3)] for n, token in enumerate(sequence.tokens[sequence.sampled()])]
    kept = Kept(np.concatenate(among, dtype=np.int32), np.array(list(map(len, among)), np.int32))
    return replace(trajectory, sequences=[replace(sequence, kept=kept, logprobs=sequence.logprobs + 5)])


def shares_of(case, config, step, limits):
    if case["batch"] == "images":
        samples = samples_with_images(chat_of(config.model.name))
        for sample in samples:
            sample.sequence.logprobs[:] = -6
        return [share.with_images(FILES) for share in pack_for_ranks(samples, limits)]
    return pack_for_ranks(Annotator(config).from_rewards(batch(case["batch"], step)), limits)


def _first_only(group):
    first, *others = group.trajectories
    return replace(group, trajectories=[first, *(replace(t, cut_turns=1) for t in others)])


def save_state(learners, folder):
    learners.snapshot(copy=False)
    learners.save_snapshot(folder)


def case_in(folder, name, place, steps, kind, changes, resume=None):
    """What `take_steps` takes. The models that `changes` names are in `folder`, as are `place` and `resume`."""
    models = {key: str(folder / changes[key]) for key in ("model.name", "teacher.name") if key in changes}
    return {
        "settings": {"trainer.lr": 1e-3, "model.name": str(folder / "llama")} | changes | models,
        "batch": kind,
        "steps": steps,
        "folder": str(folder / place / name),
        "resume": resume and str(folder / resume / name),
    }


def start_ranks(ranks, folder, cases, **environment):
    (folder / "cases.json").write_text(json.dumps(cases))
    arguments = torchrun(ranks, "tests.support.sharded", folder / "cases.json")
    return Process.module(*arguments, log=folder / "log", CUDA_VISIBLE_DEVICES="", **environment)


def take_steps(learners, case):
    """Leaves a checkpoint and `seen.json` in the case's `folder`."""
    learners.load(config := build(case["settings"]), case.get("resume") and Path(case["resume"]))
    publisher = Publisher(config, RunFolder(Path(f"{case['folder']} published")), learners, None, "a")

    def publish(version):
        if config.model.dtype:
            publisher.write(version)

    publish(0)
    seen = []
    for step in case["steps"]:
        shares = shares_of(case, config, step, learners.limits)
        result = learners.backward(shares)
        seen.append(
            {
                "loss": result.loss,
                "shares prefixes": learners._learner.sharded_model.shares_prefixes,
                "terms": result.terms,
                "log ratios": sorted(float(one) for ratios in result.log_ratios for one in ratios),
                "tokens": sum(map(len, result.log_ratios)),
                "loads": [sum(len(tree.tokens) for tree in share.trees) for share in shares],
                "norm": learners.update(step),
                "probe": learners.probe([3, 4, 5, 6, 7]).logprobs,
            }
        )
        publish(step)
    save_state(learners, Path(case["folder"]))
    (Path(case["folder"]) / "seen.json").write_text(json.dumps(seen))


def private_memory():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared  # mapped files are the page cache's


def main():
    cases, learners = json.loads(Path(sys.argv[1]).read_text()), LearnerGroup(join())
    tensor_files.FILE_BYTES = cases[0].get("part_bytes", 2**17)
    tiled_attention.STORED_TILES = 0  # recomputed inside recomputed blocks, as in a large tree
    start = peak = private_memory()

    def watch():
        nonlocal peak
        while True:
            peak = max(peak, private_memory())
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    if learners.ranks.rank:
        learners.follow()
    else:
        for case in cases:
            take_steps(learners, case)
        learners.dismiss()
    Path(f"{sys.argv[1]}.memory-{learners.ranks.rank}").write_text(str(peak - start))


if __name__ == "__main__":
    main()
