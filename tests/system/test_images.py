"""Whole runs with images, each judged by the audit, which gives the model nothing but tokens and pixels."""

import json
import re
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from tests.support import tiny_vision
from tests.support.runs import ASYNC, Recorded, as_arguments, assert_accounted, lines, run_here, tiny_settings
from tests.support.servers import NO_COMPILING, ROOT, VLLM_PYTHON, torchrun
from tests.support.tasks import ROWS, Looker
from tests.support.tiny_vision import chat_of, file_of
from trainer.audit import audit
from trainer.episode_view import episode_lines
from trainer.run_folder.episode_files import read_episodes
from trainer.run_folder.records import audited_groups

LOOKING = {"env.name": "tests.support.tasks:Looker", "run.audit": True, "trainer.steps": 3}
AHEAD = {f"{ASYNC}.max_staleness_steps": 1}
WHOLE = {"generator.image_kwargs": {"do_image_splitting": False}}


def assert_audited(settings, rows=ROWS, most=1e-4):
    assert_accounted(settings, rows)
    assert all(line["grad_norm"] > 0 for line in lines(settings, "metrics"))
    result = audit(Path(settings["run.dir"]))
    assert result["ok"] and result["fresh"]["tokens"] and result["fresh"]["max_gap"] < most
    assert result["cache_proved"] == result["groups"]
    assert result["weights_proved"] == result["groups"] * settings.get("engine.prove_weights", True)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("idefics3", WHOLE),
        ("idefics3", {"trainer.lora.rank": 4, "trainer.kl_coef": 0.1}),
        ("qwen3_vl", {"trainer.kl_coef": 0.1}),
    ],
    ids=["full", "lora", "m-rope"],
)
async def test_a_run_resumes_and_its_model_answers_elsewhere_as_it_did_here(
    vision_model, tmp_path, redis, family, changes
):
    greedy = {"data.eval_fraction": 0.2, "eval.temperature": 0.0}
    settings = tiny_settings(original := vision_model(family), tmp_path, LOOKING | AHEAD | greedy | changes)
    await run_here(settings | {"trainer.steps": 2}, redis)
    await run_here(settings, redis)
    assert_audited(settings, ROWS - 2)
    assert not redis.client.keys("*image*")

    final = tmp_path / "run/final"
    model = tiny_vision.plain_model(original if "trainer.lora.rank" in changes else final)
    before = {name: weight.clone() for name, weight in tiny_vision.plain_model(original).state_dict().items()}
    if "trainer.lora.rank" in changes:
        model = PeftModel.from_pretrained(model, final).merge_and_unload()
    changed = [name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])]
    assert changed and all(re.search("text_model|language_model|lm_head", name) for name in changed)
    saved = json.loads((final / "preprocessor_config.json").read_text())
    assert saved.get("do_image_splitting", True) == (changes != WHOLE)
    chat = chat_of(original if "trainer.lora.rank" in changes else str(final))
    for episode in read_episodes(tmp_path / "run", 3, evaluation=True):
        file, opening = file_of(Looker.prompts()[int(episode.prompt_id)]["image"]), episode.messages[:1]
        names = chat.names_in(opening)
        tokens, _ = chat.expanded(chat.opening(opening), names, {names[0]: file})
        inputs = chat.processor.inputs([file]) | {"input_ids": (ids := torch.tensor([tokens]))}
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = (ids == chat.processor.placeholder).int()
        reply = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, len(tokens) :].tolist()
        assert chat.reply_text(reply) == episode.messages[1]["content"]
        assert len(episode.images) == 2 and all(
            name in "".join(episode_lines(episode)) for name in episode.images
        )
    assert (tmp_path / "run/report.html").read_text().count("<image id=") == 2 * (2 + 6)


async def test_the_audit_fails_if_the_model_saw_another_image(vision_model, tmp_path, redis):
    class Confused(Recorded):
        async def generate(self, request):
            for name in request.images.files if request.images else ():
                request.images.files[name] = file_of(tiny_vision.picture(0))
            return await super().generate(request)

    changes = LOOKING | {"env.args.turns": 1, "trainer.steps": 1}
    await run_here(tiny_settings(vision_model(), tmp_path, changes), redis, Confused)
    assert not audit(tmp_path / "run")["ok"]


@pytest.mark.slow
def test_two_ranks(vision_model, tmp_path, start):
    settings = tiny_settings(vision_model("qwen3_vl"), tmp_path, LOOKING | {"trainer.kl_coef": 0.1})
    start(*torchrun(2, "trainer.main", *as_arguments(settings)), CUDA_VISIBLE_DEVICES="").wait()
    assert_audited(settings)


@pytest.mark.slow
def test_the_example_is_played_checked_and_evaluated(vision_model, tmp_path, start):
    changes = {"model.name": vision_model(), "run.dir": str(tmp_path / "run"), "env.args.rows": 12}
    changes["env.name"] = f"{ROOT}/examples/counting.py:TwoPictures"
    arguments = [ROOT / "examples/counting.toml", *as_arguments(changes)]
    assert re.search(r"\[image:\w{32}\]And here", start("trainer.play", *arguments, "--prompts", 1).wait())
    assert "took 2 turns" in start("trainer.main", *arguments, "--check").wait()
    assert '"unscored_fraction": 0.0' in start("trainer.evaluate", *arguments, "--json").wait()


@pytest.mark.vllm
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("idefics3", AHEAD),
        ("qwen3_vl", AHEAD | {"engine.prove_weights": False}),
        pytest.param("qwen3_5", {"trainer.lora.rank": 8, "model.dtype": "bfloat16"}, marks=pytest.mark.soak),
    ],
    ids=["tiles", "m-rope", "lora"],
)
def test_on_vllm(vision_model, tmp_path, start, family, changes):
    on_vllm = {"engine.devices": ["cpu"], "engine.vllm_python": str(VLLM_PYTHON), "generator.max_restarts": 0}
    settings = tiny_settings(vision_model(family), tmp_path, LOOKING | on_vllm | changes)
    output = start("trainer.main", *as_arguments(settings), **NO_COMPILING).wait(seconds=500)
    assert not re.search(r"\d warning:", output)
    assert_audited(settings, most=1e-4 if settings["model.dtype"] == "float32" else 1)
    assert all(
        len(one.images) == 2 for group in audited_groups(tmp_path / "run")[3] for one in group.sequences
    )


@pytest.mark.slow
def test_a_run_without_images_needs_no_image_library(vision_model, tmp_path, start):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['PIL'] = None")
    settings = tiny_settings(vision_model(), tmp_path, {"trainer.steps": 1, "data.eval_fraction": 0.2})
    output = start("trainer.main", *as_arguments(settings), cold=True, PYTHONPATH=f"{tmp_path}:{ROOT}").wait()
    assert "The report is" in output and lines(settings, "metrics")[0]["grad_norm"] > 0
