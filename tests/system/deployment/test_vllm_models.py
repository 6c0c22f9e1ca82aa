"""Today's kinds of model on real vLLM, each on a server that the trainer starts."""

import re

import pytest
import transformers

from tests.support import checkpoints
from tests.support.data import write_rows
from tests.support.runs import as_arguments, lines, tiny_settings
from tests.support.servers import NO_COMPILING, VLLM_PYTHON
from tests.system.test_final import (
    assert_same_replies_in_transformers_and_peft,
    assert_same_replies_on_plain_vllm,
    final,
)
from tests.trainer.learner.test_original import config_of
from trainer.audit import audit

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


def train(start, original, folder, dtype, changes):
    """Three steps. Returns the run's settings, once it has passed the audit."""
    on_vllm = {
        "model.dtype": dtype,
        "trainer.steps": 3,
        "run.audit": True,
        "generator.max_context_tokens": 1024,
        "engine.devices": ["cpu"],
        "engine.vllm_python": str(VLLM_PYTHON),
    }
    settings = tiny_settings(original, folder, on_vllm | changes)
    output = start("trainer.main", *as_arguments(settings), **NO_COMPILING).wait(seconds=400)
    assert "one sequence at a time" not in output and not re.search(r"\d warning:", output)
    assert all(line["grad_norm"] for line in lines(settings, "metrics"))
    result = audit(folder / "run")
    assert result["ok"] and result["fresh"]["tokens"]
    assert result["weights_proved"] == result["cache_proved"] == result["groups"] == 6
    return settings


def train_in_full(start, original, folder, dtype, changes):
    small_steps = {"trainer.lr": 1e-6} if dtype == "bfloat16" else {}
    settings = train(start, original, folder, dtype, small_steps | changes)
    assert bool(list(folder.glob("run/weights/*/patch-*"))) == (dtype == "bfloat16")
    own_class = config_of(original)["architectures"][0]
    assert transformers.AutoConfig.from_pretrained(final(settings)).architectures == [own_class]
    _, report = getattr(transformers, own_class).from_pretrained(final(settings), output_loading_info=True)
    assert not any(report.values())
    return settings


@pytest.mark.parametrize(
    ("kind", "dtype"), [("stored_head", "float32"), ("experts", "float32"), ("gpt_oss", "bfloat16")]
)
def test_a_model_trains_passes_the_audit_and_opens_as_its_own_class(tmp_path, start, kind, dtype):
    train_in_full(start, getattr(checkpoints, kind)(tmp_path / "original"), tmp_path, dtype, {})


@pytest.mark.timeout(1200)
def test_a_model_with_a_vision_tower_and_its_adapter_give_our_replies_in_other_tools(tmp_path, start):
    rows = write_rows(tmp_path / "eval.jsonl", [{"prompt": f"Test {n}?"} for n in range(2)])
    greedy = {"data.eval": rows, "eval.temperature": 0.0, "env.args.turns": 1}
    original = checkpoints.qwen3_5(tmp_path / "original")
    full = train_in_full(start, original, tmp_path / "full", "bfloat16", greedy)
    lora = {"trainer.lora.rank": 8, "trainer.lr": 1e-2}
    adapted = train(start, str(final(full)), tmp_path / "lora", "bfloat16", greedy | lora)
    for settings in (full, adapted):
        assert_same_replies_in_transformers_and_peft(settings)
    assert_same_replies_on_plain_vllm(full, adapted, tmp_path)
