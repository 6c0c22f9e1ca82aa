"""Which models share prefixes is found by a self-check. Either way, their gradient must be the plain one."""

import logging
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.model.models import load_model
from rollout.model.packed_check import why_not_packed
from tests.support import checkpoints, tiny
from tests.trainer.learner.test_learner import assert_same_as_plain, learner_for, pack, random_groups
from trainer.compute import compiled, sharded_model
from trainer.config.parse import build
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.learner.loading import load_learner
from trainer.prefix_tree import head, recurrence, tiled_attention
from trainer.prefix_tree.packing import tree_of

LLAMA4 = {"intermediate_size_mlp": 64, "num_local_experts": 2, "attention_chunk_size": 512}


@pytest.mark.parametrize("name", tiny.QUIRKS | tiny.HYBRIDS)
def test_prefixes_are_shared_with_the_plain_logprobs_and_gradient(tmp_path, name, monkeypatch):
    monkeypatch.setattr(tiled_attention, "STORED_TILES", 2)  # so that the other three are recomputed
    groups = random_groups(0, groups=2, longest=60 if name in tiny.HYBRIDS else 200)
    learner = assert_same_as_plain(tiny.save_quirky(tmp_path, name), groups, temperature=0.7)
    assert learner.sharded_model.shares_prefixes


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.save_quirky(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


@settings(max_examples=12)
@given(
    seed=st.integers(0, 10**6), run=st.sampled_from([2, 7, 32]), recompute=st.booleans(), fused=st.booleans()
)
def test_a_state_is_carried_through_random_trees(hybrid, seed, run, recompute, fused):
    changes = {"activation_checkpointing": recompute, "kernels": "fused" if fused else "portable"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrence, "SHORTEST_RUN", run)
        learner = assert_same_as_plain(hybrid, random_groups(seed, groups=2), **changes)
    assert learner.sharded_model.shares_prefixes


def test_a_prompt_goes_through_a_recurrent_layer_once_and_its_replies_together(hybrid):
    learner, shapes = learner_for(hybrid), []
    layer = learner.model.model.layers[0].linear_attn
    layer.out_proj.register_forward_hook(lambda _, given, __: shapes.append(tuple(given[0].shape[:2])))
    replies = [[5 + n // 2, *np.arange(20 - n) + n] for n in range(8)]  # pairs of them begin alike
    learner.sharded_model.logprobs(tree_of(*([*range(3, 203), *reply] for reply in replies)), 1.0)
    assert shapes == [(1, 200), (8, 20)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("llama4_text", LLAMA4, "cannot run on packed tokens"),
        ("recurrent_gemma", {"block_types": ["recurrent", "attention"], "lru_width": 64}, "would affect"),
        ("mamba", {}, "cannot go on from a shared state"),  # its scan takes no initial state
        ("bloom", {}, "packed tokens"),  # it has an attention of its own
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
    ],
)
def test_a_model_that_packing_would_change_trains_alone_and_says_why(
    tmp_path, caplog, name, changes, reason, dtype
):
    path = tiny.save_model(tmp_path, name, **changes)
    with caplog.at_level(logging.INFO):
        if dtype == "float32":
            learner = assert_same_as_plain(path, random_groups(0, groups=1, longest=8))
        else:
            learner = learner_for(path, compute_dtype=dtype)
    assert not learner.sharded_model.shares_prefixes
    assert re.search(f"one sequence at a time.*({reason})", caplog.text)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss", "glm4_moe", "olmo3", "granite"])
def test_rounding_in_bfloat16_fails_no_check(tmp_path, name):
    assert learner_for(
        tiny.save_quirky(tmp_path, name), compute_dtype="bfloat16"
    ).sharded_model.shares_prefixes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_window_that_is_only_in_the_mask_is_caught_however_wide(tmp_path, dtype):
    model = load_model(tiny.save_model(tmp_path, "olmo3", sliding_window=4096), dtype, packed=True)
    assert why_not_packed(model, model.dtype, model.device) is None
    model.model.layers[0].self_attn.sliding_window = None  # it no longer tells the attention function
    assert "logits are off" in why_not_packed(model, model.dtype, model.device)
    assert model.config.sliding_window == 4096


def test_a_state_that_loses_its_gradient_is_caught_and_the_result_stays_right(hybrid, monkeypatch, caplog):
    real = recurrence._State.update_recurrent_state
    monkeypatch.setattr(
        recurrence._State,
        "update_recurrent_state",
        lambda self, state, *rest: real(self, state.detach(), *rest),
    )
    assert not assert_same_as_plain(hybrid, random_groups(0, groups=1)).sharded_model.shares_prefixes
    assert "Qwen3_5GatedDeltaNet into branches failed its self-check" in caplog.text


@pytest.mark.parametrize(
    ("name", "changes"),
    [("granite", {"logits_scaling": 4.0}), ("opt", {"enable_bias": False}), ("llama4_text", LLAMA4)],
)
def test_a_models_own_forward_pass_gives_its_logits_in_chunks(tmp_path, monkeypatch, name, changes):
    monkeypatch.setattr(head, "FEW_LOGITS", 3 * tiny.VOCABULARY)
    monkeypatch.setattr(sharded_model, "why_not_packed", lambda *_: "this test says so")
    path, groups = tiny.save_model(tmp_path, name, **changes), random_groups(0, groups=1)
    learner, rows = assert_same_as_plain(path, groups, temperature=0.7), []
    learner.model.lm_head.register_forward_hook(lambda _, given, __: rows.append(given[0].shape[-2]))
    learner.backward(pack(learner, groups))
    assert not learner.sharded_model.shares_prefixes and max(rows) == 3


def test_a_reference_that_fails_the_check_alone_is_given_no_trees(model, monkeypatch):
    reasons = iter(["this test says so", None])
    monkeypatch.setattr(sharded_model, "why_not_packed", lambda *_: next(reasons))
    config = build({"model.name": model, "trainer.kl_coef": 0.1})
    learner = load_learner(config, None, ALONE_ON_CPU)
    assert learner.sharded_model.shares_prefixes
    assert learner.backward(pack(learner, random_groups(0))).terms["kl"] == pytest.approx(0, abs=1e-6)


def test_towers_that_never_run_do_not_stop_compilation(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "_compile", lambda function: function)
    assert learner_for(checkpoints.gemma4(tmp_path), compile=True).sharded_model.compiled
