"""What we save has the original checkpoint's names, config and untrained parts."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from buffer.errors import ConfigError
from rollout.engines.base import Update
from rollout.engines.embedded.engine import EmbeddedEngine
from rollout.model.weights.mirror import Mirror
from rollout.model.weights.naming import stored_tensors
from rollout.salt import WeightVersion
from tests.rollout.weights.published import Published
from tests.support import checkpoints, tiny
from tests.support.sharded import save_state
from trainer.config.parse import build
from trainer.distributed import tensor_files

UNTRAINED = ("model.visual.", "mtp.", "h.0.attn.bias", "e_score_correction_bias")
KINDS = ["stored_head", "experts", "gpt_oss", "qwen3_5", "gpt2", "router_bias"]


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def without_dtypes(config):
    kept = {key: value for key, value in config.items() if key not in ("dtype", "torch_dtype")}
    return {key: without_dtypes(value) if isinstance(value, dict) else value for key, value in kept.items()}


def assert_laid_out_as(original, folder, dtype):
    before, after = stored_tensors(Path(original)), stored_tensors(Path(folder))
    assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
    for name, tensor in after.items():
        untrained = any(part in name for part in UNTRAINED)
        assert tensor.dtype == (before[name].dtype if untrained else dtype), name
        assert torch.equal(tensor, before[name].to(tensor.dtype)) == untrained, name
    assert without_dtypes(config_of(folder)) == without_dtypes(config_of(original))
    own_class = getattr(transformers, config_of(original)["architectures"][0])
    model, report = own_class.from_pretrained(folder, output_loading_info=True)
    assert model.dtype == dtype and not report["missing_keys"] and not report["mismatched_keys"]
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_versions_and_checkpoints_are_laid_out_as_the_original(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 2**17)  # several files, and an index
    original = getattr(checkpoints, kind)(tmp_path / "original")
    published = Published(original, tmp_path, {"trainer.lr": 0.1}).add(2)
    assert_laid_out_as(original, published.paths[1], torch.bfloat16)
    assert Path(published.paths[1], "preprocessor_config.json").exists() == (kind == "qwen3_5")

    tokens, learners = list(range(3, 30)), published.learners
    expected = learners.probe(tokens).logprobs
    save_state(learners, tmp_path / "checkpoint")
    learners.load(build({"model.name": original}), tmp_path / "checkpoint")
    learners.save_weights(tmp_path / "final")
    model = assert_laid_out_as(original, tmp_path / "final", torch.float32)
    assert tiny.plain_logprobs(model, tokens).tolist() == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
async def test_patches_use_the_originals_names(tmp_path, kind):
    published, mirror = (
        Published(getattr(checkpoints, kind)(tmp_path / "original"), tmp_path).add(3),
        Mirror(),
    )
    assert not list(Path(published.paths[2]).glob("*.safetensors"))
    published.assert_is(2, mirror.fetch(published.paths[2]).whole)
    if kind != "qwen3_5":
        engine = EmbeddedEngine("bfloat16", 64, 64)
        for version in (1, 2):  # it joins late, and then follows a patch
            synced = await engine.sync(Update(WeightVersion("r", "a", version), published.paths[version]))
            assert synced.proved and not synced.repaired
        await engine.close()


def test_weights_that_are_stored_as_one_tensor_go_into_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 1)
    original = checkpoints.joined(tmp_path / "original")
    Published(original, tmp_path).learners.save_weights(tmp_path / "final")
    before, after = stored_tensors(Path(original)), stored_tensors(tmp_path / "final")
    assert after.keys() == before.keys() and all(torch.equal(after[name], before[name]) for name in before)


def test_a_checkpoint_that_holds_only_the_language_model_still_resumes(tmp_path):
    """Run folders of format 1 have such checkpoints."""
    original = checkpoints.qwen3_5(tmp_path / "original")
    learners = Published(original, tmp_path, {"trainer.lr": 0.1}).add(2).learners
    expected = learners.probe([3, 4, 5, 6])
    save_state(learners, old := tmp_path / "checkpoint")
    learners._learner.model.save_pretrained(old / "model")
    assert config_of(old / "model")["model_type"] == "qwen3_5_text"
    learners.load(build({"model.name": original}), old)
    assert learners.probe([3, 4, 5, 6]).logprobs == pytest.approx(expected.logprobs, abs=1e-5)
    learners.save_weights(tmp_path / "final")
    assert_laid_out_as(original, tmp_path / "final", torch.float32)


def test_a_pickled_original_is_saved_in_transformers_own_layout_with_a_warning(tmp_path, caplog):
    original = Path(tiny.save_model(tmp_path / "original"))
    torch.save(tensors := stored_tensors(original), original / "pytorch_model.bin")
    (original / "model.safetensors").unlink()
    saved = Published(str(original), tmp_path).add().paths[0]
    assert stored_tensors(Path(saved)).keys() == tensors.keys()
    assert "saved as those of a LlamaForCausalLM" in caplog.text


def test_a_quantised_original_is_refused_with_the_fix(tmp_path):
    original = Path(checkpoints.gpt_oss(tmp_path))
    quantised = config_of(original) | {"quantization_config": {"quant_method": "mxfp4"}}
    (original / "config.json").write_text(json.dumps(quantised))
    with pytest.raises(ConfigError, match="quantised.*mxfp4.*bfloat16 copy"):
        Published(str(original), tmp_path)
