"""Distillation, against a plain forward pass of student and teacher."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from buffer.errors import ConfigError
from rollout.errors import EngineUnavailable
from tests.support import tiny
from tests.support.runs import load_into, tiny_settings
from tests.support.servers import free_port
from tests.trainer.learner.test_learner import gradient, pack, random_groups
from trainer.algorithms.steps import Annotator
from trainer.algorithms.teacher import LOGPROBS, check_teacher
from trainer.config.parse import build
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.learner.loading import load_learner
from trainer.losses import centred


def policy_gradient(inputs):
    return -inputs.advantages * inputs.logprobs


@pytest.mark.parametrize(("advantage", "architecture"), [("none", "llama"), ("centred", "lfm2")])
def test_each_token_is_pushed_by_how_much_more_the_teacher_likes_it(model, tmp_path, advantage, architecture):
    """LFM2 shares no prefixes, so the student's passes must be packed to suit it."""
    path = tiny.save_model(tmp_path, architecture, seed=1, **(tiny.QUIRKS | tiny.HYBRIDS)[architecture])
    groups, student, teacher = random_groups(0, groups=1), tiny.plain_model(model), tiny.plain_model(path)
    terms, gaps = [], []
    for group in groups:
        rewards = centred(torch.tensor([one.reward for one in group.trajectories]).numpy())
        for sequence, reward in zip(group.sequences, rewards * (advantage != "none"), strict=True):
            ours, theirs = (
                tiny.plain_logprobs(one, sequence.tokens)[sequence.sampled() - 1]
                for one in (student, teacher)
            )
            gaps.append((ours - theirs).detach())
            terms.append(-(float(reward) - 0.5 * gaps[-1]) * ours)
    torch.cat(terms).mean().backward()

    settings = {"advantage": advantage, "loss": f"{__name__}:policy_gradient"}
    config = build({"model.name": model, "trainer": settings, "teacher": {"name": path, "weight": 0.5}})
    learner = load_learner(config, None, ALONE_ON_CPU)
    policy, taught_by = learner.model, learner.objective.terms[0].model._model
    stats = learner.backward(pack(learner, groups))
    assert stats.terms["teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), abs=1e-5)
    assert (gradient(policy) - gradient(student)).norm() < 1e-4 * gradient(student).norm()
    assert all(weight.grad is None for weight in taught_by.parameters())


def config_with(model, folder, **teacher):
    changes = {f"teacher.{name}": value for name, value in teacher.items()}
    return build(tiny_settings(model, folder, changes | {"run.connect_s": 0.1}))


def with_two_tokens_swapped(model, folder):
    file = Path(shutil.copytree(model, folder / "other")) / "tokenizer.json"
    saved = json.loads(file.read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(saved))
    return str(file.parent)


async def test_a_teacher_that_cannot_teach_is_refused_with_the_reason(model, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    for teacher, error, message in [
        ({"name": str(adapter)}, ConfigError, "Merge it into its model"),
        (
            {"name": with_two_tokens_swapped(model, tmp_path)},
            ConfigError,
            "another vocabulary.*the token 'a'",
        ),
        ({"name": str(tmp_path)}, ConfigError, "Cannot load teacher.name"),
        ({"name": model, "url": "http://127.0.0.1:1"}, ConfigError, "only one"),
        ({"url": "localhost"}, ConfigError, "http://host:port"),
        ({"url": f"http://127.0.0.1:{free_port()}"}, EngineUnavailable, "teacher .* does not answer"),
    ]:
        with pytest.raises(error, match=message):
            await check_teacher(config_with(model, tmp_path, **teacher), tiny.tokenizer())


@pytest.mark.vllm
async def test_a_server_scores_as_the_model_does_and_its_vocabulary_is_checked(
    model, versions, tmp_path, vllm
):
    config = config_with(model, tmp_path, url=f"{vllm.url}/v1")
    assert (await check_teacher(config, tiny.tokenizer()))[1] == 2047
    other = type(tiny.tokenizer()).from_pretrained(with_two_tokens_swapped(model, tmp_path))
    with pytest.raises(ConfigError, match="another vocabulary"):
        await check_teacher(config, other)

    await load_into(vllm, versions[1])
    plain = tiny.plain_model(versions[1])
    for sample in await Annotator(config, tiny.tokenizer()).annotate(random_groups(0)):
        at = sample.sequence.sampled()
        expected = tiny.plain_logprobs(plain, sample.sequence.tokens)[at - 1]
        assert sample.arrays[LOGPROBS][at] == pytest.approx(expected.tolist(), abs=1e-4)
