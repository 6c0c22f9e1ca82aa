"""Whole runs on the GPU, each judged by the audit."""

from pathlib import Path

import pytest

from tests.support.runs import ASYNC, as_arguments, assert_accounted, lines, run_here, tiny_settings
from tests.support.tasks import ROWS
from trainer.audit import audit

ON_GPU = {"model.dtype": "bfloat16", "engine.cache_tokens": 4096, "run.audit": True, "trainer.steps": 3}
AHEAD = {f"{ASYNC}.max_staleness_steps": 1}


def assert_trained_and_audited(settings):
    assert_accounted(settings, ROWS)
    assert all(line["grad_norm"] > 0 for line in lines(settings, "metrics"))
    result = audit(Path(settings["run.dir"]))
    assert result["ok"] and result["fresh"]["tokens"]


async def test_an_async_run_sends_patches_and_resumes(model, tmp_path, redis):
    settings = tiny_settings(model, tmp_path, ON_GPU | AHEAD | {"trainer.lr": 1e-6, "trainer.steps": 4})
    await run_here(settings | {"trainer.steps": 2}, redis)
    (engine,) = await run_here(settings, redis)
    assert_trained_and_audited(settings)
    whole = Path(model, "model.safetensors").stat().st_size / 2
    assert all(line["publish_bytes"] < whole / 2 for line in lines(settings, "metrics"))
    assert all(engine.proved) and "cuda in bfloat16, with fused" in (await engine.status()).note


@pytest.mark.parametrize(
    "changes",
    [
        {"trainer.lora.rank": 4, "trainer.kl_coef": 0.1} | AHEAD,
        {"generator.top_p": 0.9, "trainer.activation_checkpointing": 1},
    ],
    ids=["lora", "top-p"],
)
async def test_a_run_passes_the_audit(model, tmp_path, redis, changes):
    settings = tiny_settings(model, tmp_path, ON_GPU | changes)
    await run_here(settings, redis)
    assert_trained_and_audited(settings)


async def test_a_run_with_a_teacher_passes_the_audit(versions, tmp_path, redis):
    settings = tiny_settings(versions[1], tmp_path, ON_GPU | {"teacher.name": versions[0]})
    await run_here(settings, redis)
    assert_trained_and_audited(settings)
    assert all(line["teacher_kl"] > 0 for line in lines(settings, "metrics"))


def test_one_command_takes_turns_on_a_small_card_without_bfloat16(simulated, model, tmp_path, start):
    """The card has room for the trainer's pass or for the engine's workspace, and not for both."""
    changes = {"run.audit": True, "trainer.steps": 3, "trainer.eval_every": 2, "data.eval_fraction": 0.2}
    settings = tiny_settings(model, tmp_path, changes)
    del settings["model.dtype"]
    card = {"SIMULATED_GPU_GB": "2.2", "SIMULATED_GPU_CAPABILITY": "7.5"}
    output = start("trainer.main", *as_arguments(settings), **card).wait(seconds=200)
    assert "by turns" in output and "runs on cuda in float32" in output and "warning" not in output
    assert [line["step"] for line in lines(settings, "eval")] == [0, 2, 3]
    assert audit(Path(settings["run.dir"]))["ok"]
    assert all(line["grad_norm"] > 0 for line in lines(settings, "metrics"))
