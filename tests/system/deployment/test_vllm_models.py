"""Today's kinds of model on real vLLM, each on a server that the trainer starts."""

import re

import pytest
import transformers

from tests.support import checkpoints
from tests.support.runs import as_arguments, lines, tiny_settings
from tests.support.servers import VLLM_PYTHON
from tests.trainer.learning.test_original import config_of
from trainer.audit import audit

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]


def train(start, original, folder, dtype, changes):
    """Three steps. Returns the run folder, once it has passed the audit."""
    on_vllm = {
        "model.dtype": dtype,
        "trainer.steps": 3,
        "run.audit": True,
        "generator.max_context_tokens": 1024,
        "engine.devices": ["cpu"],
        "engine.vllm_python": str(VLLM_PYTHON),
    }
    settings = tiny_settings(original, folder, on_vllm | changes)
    output = start("trainer.main", *as_arguments(settings), TORCH_COMPILE_DISABLE="1").wait(seconds=400)
    assert "one sequence at a time" not in output and not re.search(r"\d warning:", output)
    assert all(line["grad_norm"] for line in lines(settings, "metrics"))
    result = audit(folder / "run")
    assert result["ok"] and result["fresh"]["tokens"]
    assert result["weights_proved"] == result["cache_proved"] == result["groups"] == 6
    return folder / "run"


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("stored_head", "float32"), ("experts", "float32"), ("gpt_oss", "bfloat16"), ("qwen3_5", "bfloat16")],
)
def test_a_model_trains_passes_the_audit_and_opens_as_its_own_class(tmp_path, start, kind, dtype):
    original = getattr(checkpoints, kind)(tmp_path / "original")
    folder = train(start, original, tmp_path, dtype, {"trainer.lr": 1e-6} if dtype == "bfloat16" else {})
    assert bool(list(folder.glob("weights/*/patch-*"))) == (dtype == "bfloat16")
    own_class = config_of(original)["architectures"][0]
    assert transformers.AutoConfig.from_pretrained(folder / "final").architectures == [own_class]
    _, report = getattr(transformers, own_class).from_pretrained(folder / "final", output_loading_info=True)
    assert not any(report.values())


def test_an_adapter_trains_on_the_language_model_of_one_with_a_vision_tower(tmp_path, start):
    changes = {"trainer.lora.rank": 8, "trainer.lr": 1e-2}
    folder = train(start, checkpoints.qwen3_5(tmp_path / "original"), tmp_path, "bfloat16", changes)
    assert (folder / "final/adapter_config.json").exists()
