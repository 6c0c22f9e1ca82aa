"""Ranks that share each tree, judged against one process."""

from types import SimpleNamespace

import pytest
import transformers

from benchmarks.gpu.shapes import QWEN_1_5B
from buffer.errors import ConfigError
from tests.support import checkpoints, tiny
from tests.support.runs import tiny_settings
from tests.support.sharded import case_in, start_ranks, take_steps
from tests.trainer.launch.test_placement import cards
from tests.trainer.learner.test_sharding import assert_same_update, seen
from trainer.config.parse import build
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.launch import preflight
from trainer.launch.dry_run import dry_run
from trainer.launch.run import check
from trainer.learner.learner_group import LearnerGroup

SHARERS = "trainer.context_parallel"
CASES = {
    "one key head": ("llama", "full", {}),
    "uneven heads in many passes": ("uneven", "full", {"trainer.micro_batch_tokens": 40}),
    "a sliding window, recomputed": ("mistral", "full", {"trainer.activation_checkpointing": True}),
    "sinks and experts": ("gpt-oss", "full", {}),
    "a loss on whole sequences": ("llama", "full", {"trainer.loss": "gspo", "trainer.clip_low": 0.9}),
    "top-k": ("llama", "top-k", {}),
    # Some ranks have no target. Some gradients are mere rounding, which Adam's usual epsilon would blow up.
    "one sample": ("llama", "one sample", {"trainer.mask_truncated": True, "trainer.adam_eps": 1e-4}),
    "fused lora with kl": (
        "uneven",
        "full",
        {"trainer.kernels": "fused", "trainer.lora.rank": 3, "trainer.kl_coef": 0.3},
    ),
    "a teacher": ("llama", "full", {"teacher.name": "mistral"}),
    "images": ("qwen3_vl", "images", {"generator.image_kwargs": {}}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, vision_model):
    folder, heads = tmp_path_factory.mktemp("context"), {"num_attention_heads": 4}
    tiny.save_model(folder / "llama", **heads)
    tiny.save_model(folder / "uneven", hidden_size=72, num_attention_heads=9, num_key_value_heads=3)
    tiny.save_model(folder / "mistral", "mistral", sliding_window=9, num_key_value_heads=2, **heads)
    tiny.save_quirky(folder / "gpt-oss", "gpt_oss")
    (folder / "qwen3_vl").symlink_to(vision_model("qwen3_vl"))

    def case(name, place, steps, sharers=1, resume=None):
        model, kind, changes = CASES[name]
        return case_in(
            folder, name, place, steps, kind, changes | {"model.name": model, SHARERS: sharers}, resume
        )

    # The vision model has two heads.
    shared = [case(name, str(n), [1, 2], n) for n in (2, 4) for name in CASES if (name, n) != ("images", 4)]
    four = start_ranks(4, folder, shared)
    for name in CASES:
        take_steps(LearnerGroup(ALONE_ON_CPU), case(name, "start", []))
        take_steps(LearnerGroup(ALONE_ON_CPU), case(name, "one", [1, 2]))
    take_steps(LearnerGroup(ALONE_ON_CPU), case("one key head", "unbroken", [1, 2, 3]))
    four.wait(seconds=400)
    take_steps(LearnerGroup(ALONE_ON_CPU), case("one key head", "resumed", [3], resume="4"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sharers"), [(name, n) for name in CASES for n in "24" if (name, n) != ("images", "4")]
)
def test_four_ranks_in_groups_give_the_logprobs_and_update_of_one(folder, name, sharers):
    assert_same_update(folder, name, sharers, "one")
    for ours, theirs in zip(seen(folder, sharers, name), seen(folder, "one", name), strict=True):
        assert len(ours["loads"]) == 4 // int(sharers)
        assert ours["log ratios"] == pytest.approx(theirs["log ratios"], abs=1e-4)
        for key in ("loss", "terms", "tokens", "norm", "probe"):
            assert (ours[key] or 0) == pytest.approx(theirs[key] or 0, rel=1e-4, abs=1e-6), key


@pytest.mark.slow
def test_a_checkpoint_of_sharing_ranks_resumes_on_one(folder):
    assert_same_update(folder, "one key head", "resumed", "unbroken")


@pytest.mark.slow
def test_a_model_that_cannot_run_on_packed_tokens_is_refused_as_it_loads(tmp_path):
    settings = {"model.name": tiny.save_model(tmp_path / "opt", "opt"), SHARERS: 2}
    output = start_ranks(2, tmp_path, [{"settings": settings, "steps": [], "folder": str(tmp_path)}]).wait(
        code=1
    )
    assert f"{tmp_path}/opt cannot use trainer.context_parallel, because" in output


@pytest.mark.parametrize(
    ("hybrid", "ranks", "sharers", "message"),
    [
        (False, 1, 2, "must divide the number of ranks, which is 1"),
        (False, 4, 4, "model cannot use .* needs an attention head, and it has 2"),
        (True, 2, 2, "qwen3_5_text cannot use .* recurrent layers"),
    ],
)
def test_what_cannot_be_shared_is_refused_before_the_run(
    tmp_path, monkeypatch, hybrid, ranks, sharers, message
):
    (checkpoints.qwen3_5 if hybrid else tiny.save_model)(tmp_path / "model")
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    with pytest.raises(ConfigError, match=message):
        check(
            build(
                tiny_settings(str(tmp_path / "model"), tmp_path, {SHARERS: sharers, "generator.workers": 0})
            )
        )


def test_a_check_says_how_the_ranks_are_grouped(model, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    checked = check(build(tiny_settings(model, tmp_path, {SHARERS: 2, "generator.workers": 0})))
    assert "      ranks: 4, of which 2 share each sequence" in dry_run(checked)


@pytest.mark.parametrize(("ranks", "advice"), [(4, ""), (1, " under torchrun --nproc-per-node 2")])
def test_the_planner_proposes_the_fewest_ranks_that_hold_the_longest_episode(monkeypatch, ranks, advice):
    def plan(ranks, **changes):
        monkeypatch.setattr(preflight, "find_gpus", lambda: cards(4, gb=80, local_ranks=ranks))
        settings = {
            "model.name": "m",
            "generator.max_context_tokens": 200_000,
            "generator.workers": 0,
        } | changes
        chat = SimpleNamespace(processor=None)
        return preflight.placed(build(settings), transformers.Qwen2Config(**QWEN_1_5B), chat, None, ranks)

    with pytest.raises(ConfigError, match=f"It would fit{advice} with trainer.context_parallel=2.$"):
        plan(ranks)
    assert plan(max(ranks, 2), **{SHARERS: 2})[0].trainer.micro_batch_tokens
