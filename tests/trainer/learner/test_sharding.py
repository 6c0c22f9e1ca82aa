"""Two CPU ranks under torchrun, judged against one process."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from buffer.messages import Span, TokenSequence
from rollout.model.weights.mirror import Mirror
from rollout.model.weights.patches import read_patch
from tests.support import checkpoints, tiny
from tests.support.sharded import case_in, start_ranks, take_steps
from tests.trainer.learner.test_learner import random_groups
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.distributed.tensor_files import read_tensors
from trainer.learner.learner_group import LearnerGroup
from trainer.prefix_tree.packing import PassLimits, pack_for_ranks, pack_trees
from trainer.run_folder.versions import version_path
from trainer.sample import Sample

pytestmark = pytest.mark.slow

CASES = {
    "one pass": ("full", {}),
    "many passes": ("full", {"trainer.micro_batch_tokens": 40}),
    "nothing for one rank": ("one sample", {"trainer.mask_truncated": True}),
    "no gradient": ("flat", {}),
    "kl and recomputation": ("full", {"trainer.kl_coef": 0.3, "trainer.activation_checkpointing": True}),
    "lora": ("full", {"trainer.lora.rank": 3, "trainer.activation_checkpointing": True}),
    "another optimizer": ("full", {"trainer.optimizer": "torch.optim:RAdam", "trainer.weight_decay": 0.1}),
    "by sequence, with other betas": (
        "full",
        {"trainer.loss_average": "sequence", "trainer.adam_betas": [0.8, 0.9]},
    ),
    "experts": ("full", {"model.name": "mixtral"}),
    "hybrid with a vision tower": (
        "full",
        {"model.name": "qwen3.5", "trainer.activation_checkpointing": True},
    ),
    "a teacher": ("full", {"teacher.name": "mixtral", "trainer.micro_batch_tokens": 40}),
    "sinks": ("full", {"model.name": "gpt-oss"}),
    "fused, with lora as its own reference": (
        "full",
        {
            "trainer.kernels": "fused",
            "trainer.micro_batch_tokens": 40,
            "trainer.lora.rank": 3,
            "trainer.kl_coef": 0.3,
        },
    ),
    "no prefix tree": ("full", {"model.name": "opt"}),
    "no prefix tree after an error in a block": ("full", {"model.name": "stablelm", "trainer.lora.rank": 3}),
    "bfloat16": ("full", {"trainer.compute_dtype": "bfloat16"}),
    "bfloat16 patches": ("full", {"model.name": "mixtral", "model.dtype": "bfloat16", "trainer.lr": 1e-6}),
    "bfloat16 patches of odd shares": ("full", {"model.dtype": "bfloat16", "trainer.lr": 1e-6}),
    "bfloat16 lora": ("full", {"trainer.compute_dtype": "bfloat16", "trainer.lora.rank": 3}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each case is in `one/`, `two/`, and as a third step after each of those on the other number of ranks."""
    folder = tmp_path_factory.mktemp("sharding")
    tiny.save_model(folder / "llama", intermediate_size=127)  # which two ranks cannot halve
    tiny.save_model(folder / "mixtral", "mixtral")
    checkpoints.qwen3_5(folder / "qwen3.5")
    tiny.save_quirky(folder / "gpt-oss", "gpt_oss")
    tiny.save_model(folder / "stablelm", "stablelm")
    tiny.save_model(folder / "opt", "opt", enable_bias=False)  # a key's bias has only rounding for a gradient

    def case(name, place, steps, resume=None):
        return case_in(folder, name, place, steps, *CASES[name], resume)

    resumed = ("one pass", "lora", "experts", "hybrid with a vision tower")
    for name in CASES:
        take_steps(LearnerGroup(ALONE_ON_CPU), case(name, "one", [1, 2]))
    cases = [case(n, "two", [1, 2]) for n in CASES] + [case(n, "one-two", [3], "one") for n in resumed]
    start_ranks(2, folder, cases).wait()
    for name in resumed:
        take_steps(LearnerGroup(ALONE_ON_CPU), case(name, "two-one", [3], "two"))
        take_steps(LearnerGroup(ALONE_ON_CPU), case(name, "unbroken", [1, 2, 3]))
    for name in CASES:
        take_steps(LearnerGroup(ALONE_ON_CPU), case(name, "start", []))
    return folder


def flat(folder, stem, prefix=""):
    tensors = dict(read_tensors(folder, stem))
    return torch.cat(
        [torch.zeros(1), *(tensors[k].flatten() for k in sorted(tensors) if k.startswith(prefix))]
    )


def assert_same_update(folder, name, ours, theirs, tolerance=1e-4):
    start, first, second = (flat(folder / place / name / "model", "") for place in ("start", ours, theirs))
    assert (first - second).norm() <= tolerance * (second - start).norm()
    first, second = (flat(folder / place / name, "optimizer", "exp_avg/") for place in (ours, theirs))
    assert (first - second).norm() <= tolerance * second.norm()
    assert bool(second.any()) == (name != "no gradient")


def seen(folder, place, name):
    return json.loads((folder / place / name / "seen.json").read_text())


@pytest.mark.parametrize("name", [name for name in CASES if "bfloat16" not in name])
def test_two_ranks_make_the_same_update_as_one(folder, name):
    assert_same_update(folder, name, "two", "one")
    for ours, theirs in zip(seen(folder, "two", name), seen(folder, "one", name), strict=True):
        for key in ("loss", "terms", "tokens", "norm", "probe"):
            assert (ours[key] or 0) == pytest.approx(theirs[key] or 0, rel=1e-4, abs=1e-6), key
        assert ours["shares prefixes"] == ("no prefix tree" not in name)
        assert (min(ours["loads"]) == 0) == (name in ("nothing for one rank", "no gradient"))


@pytest.mark.parametrize(("name", "exact"), [("bfloat16", "one pass"), ("bfloat16 lora", "lora")])
@pytest.mark.parametrize("place", ["one", "two"])
def test_bfloat16_compute_is_near_float32_and_keeps_float32_masters(folder, name, exact, place):
    ours, theirs = (flat(folder / place / case, "optimizer", "exp_avg/") for case in (name, exact))
    assert 1e-4 < (ours - theirs).norm() / theirs.norm() < 0.3
    weights = flat(folder / place / name / "model", "")
    assert weights.dtype == torch.float32 and (weights != weights.bfloat16()).float().mean() > 0.9


@pytest.mark.parametrize("name", [name for name in CASES if "patches" in name])
def test_each_rank_patches_and_samples_its_own_share(folder, name):
    mirror, newest = Mirror(), version_path(folder / "two" / f"{name} published", "a", 2)
    assert sorted(path.name[:11] for path in newest.iterdir()) == [
        "manifest.js",
        "patch-00000",
        "patch-00001",
    ]
    rebuilt = Path(mirror.fetch(str(newest)).whole)
    assert torch.equal(flat(rebuilt, ""), flat(folder / "two" / name / "model", "").bfloat16().float())
    tensors, sample = dict(read_tensors(rebuilt, "")), list(read_patch(newest, "sample"))
    assert {key for key, _ in sample} == tensors.keys()
    assert all(
        (tensors[key].view(torch.int16).flatten().numpy()[at] == bits).all() for key, (at, bits) in sample
    )


@pytest.mark.parametrize("name", ["one pass", "lora", "experts"])
@pytest.mark.parametrize("place", ["two-one", "one-two"])
def test_a_checkpoint_resumes_on_another_number_of_ranks(folder, name, place):
    assert_same_update(folder, name, place, "unbroken")


@pytest.mark.parametrize("name", ["one pass", "experts"])
def test_what_two_ranks_write_opens_with_from_pretrained(folder, name):
    path = folder / "two" / name / "model"
    assert len(list(path.glob("*.safetensors"))) > 2
    expected = tiny.plain_logprobs(tiny.plain_model(path), [3, 4, 5, 6, 7])
    assert seen(folder, "two", name)[-1]["probe"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="tells mapped files from private memory as Linux does")
def test_no_rank_holds_the_whole_float32_model_to_load_or_save(tmp_path):
    sizes = {
        "hidden_size": 512,
        "intermediate_size": 2048,
        "num_hidden_layers": 40,
        "initializer_range": 0.02,
    }
    model = tiny.plain_model(tiny.save_model(tmp_path / "model", **sizes))
    size = 4 * model.num_parameters()
    model.bfloat16().save_pretrained(tmp_path / "model")
    settings = {"model.name": str(tmp_path / "model")}
    case = {"settings": settings, "steps": [], "folder": str(tmp_path / "out"), "part_bytes": 2**23}
    # Count live tensors alone. By default glibc also keeps freed ones: a share that varies from run to run.
    start_ranks(2, tmp_path, [case], MALLOC_MMAP_THRESHOLD_="65536").wait()
    peaks = [int(path.read_text()) / size for path in tmp_path.glob("cases.json.memory-*")]
    assert len(peaks) == 2 and all(0.5 < peak < 0.7 for peak in peaks), peaks


def test_a_model_stored_in_bfloat16_trains_with_exact_constants(tmp_path):
    path = tiny.save_model(tmp_path / "model", "gemma", hidden_size=96)  # whose root is not exact in bfloat16
    tiny.plain_model(path).bfloat16().save_pretrained(path)
    case = {"settings": {"model.name": path}, "batch": "flat", "steps": [1], "folder": str(tmp_path / "out")}
    take_steps(LearnerGroup(ALONE_ON_CPU), case)
    probe = json.loads(Path(case["folder"], "seen.json").read_text())[0]["probe"]
    assert probe == pytest.approx(
        tiny.plain_logprobs(tiny.plain_model(path), [3, 4, 5, 6, 7]).tolist(), abs=2e-5
    )


@given(seed=st.integers(0, 999), ranks=st.integers(2, 5), budget=st.integers(1, 300))
def test_every_sample_is_dealt_once_and_ranks_differ_by_at_most_a_pass(seed, ranks, budget):
    samples = [Sample.of(sequence) for group in random_groups(seed) for sequence in group.sequences]
    per_rank = [share.trees for share in pack_for_ranks(samples, PassLimits(budget, ranks))]
    dealt = [sample for assigned in per_rank for tree in assigned for sample in tree.samples]
    assert sorted(map(id, dealt)) == sorted(map(id, samples))
    assert max(map(len, per_rank)) - min(map(len, per_rank)) <= 1
    assert max(map(len, per_rank)) <= -(-len(pack_trees(samples, budget)) // ranks)


def test_ranks_get_even_loads_and_keep_their_shared_prefixes():
    rng, samples = np.random.default_rng(0), []
    for _ in range(37):
        prompt = rng.integers(3, 999, rng.integers(100, 400), np.int32)
        for _ in range(8):
            tokens = np.concatenate([prompt, rng.integers(3, 999, rng.integers(10, 200), np.int32)])
            samples.append(Sample.of(TokenSequence(tokens, np.empty(0), [Span(len(prompt), len(tokens), 0)])))
    loads = [
        sum(len(tree.tokens) for tree in share.trees)
        for share in pack_for_ranks(samples, PassLimits(4096, 4))
    ]
    assert max(loads) < 1.05 * min(loads)
    assert sum(loads) < 1.1 * sum(len(tree.tokens) for tree in pack_trees(samples, 10**6))
