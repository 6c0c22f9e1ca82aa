"""A trained model is never lost, and behaves in other tools as it did in our evaluation."""

import asyncio
import json
import os
import shutil
import stat
import urllib.request
from pathlib import Path

import msgspec
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from buffer.errors import ConfigError, SaltstreamError
from rollout.vllm_server import CPU_ENVIRONMENT, CPU_FLAGS, ENTRY
from tests.support import checkpoints, scripted_models, tiny
from tests.support.data import write_rows
from tests.support.runs import Recorded, lines, run_here, tiny_settings
from tests.support.servers import NO_COMPILING, RedisServer, VllmServer
from trainer.config.parse import build, from_arguments
from trainer.launch.eval_job import evaluate_model
from trainer.launch.run import check
from trainer.model_files.export import Export
from trainer.publish.frozen_model import FrozenModel
from trainer.run_folder.episode_files import read_episodes
from trainer.run_folder.saved_model import find_model

NEW_TOKENS = 6
NEAR_TIE = 0.06  # three times the largest gap between vLLM in bfloat16 and transformers, on the tiny models
TO_SEVEN = {"env.name": f"{__name__}:says", "generator.n_samples_per_prompt": 8, "trainer.steps": 6}
GENTLY = {"trainer.lr": 2e-3}
LORA = {"trainer.lora.rank": 8, "trainer.lr": 3e-2}


def says(completion, row, digit="7"):
    return float(completion == digit)


def settings_for(model, folder, changes=None):
    data = {
        f"data.{name}": write_rows(folder / f"{name}.jsonl", [{"prompt": f"{word} {n}?"} for n in range(4)])
        for name, word in (("train", "Question"), ("eval", "Test"))
    }
    usual = {"env.name": "tests.support.tasks:letters", "eval.temperature": 0.0, "trainer.steps": 2}
    return tiny_settings(model, folder, data | usual | (changes or {}))


def final(settings):
    return Path(settings["run.dir"], "final")


def evaluated(settings, step=None):
    """Each evaluation prompt's text, with our greedy reply."""
    step = settings["trainer.steps"] if step is None else step
    episodes = read_episodes(Path(settings["run.dir"]), step, evaluation=True)
    return {one.messages[0]["content"]: one.messages[-1]["content"] for one in episodes}


def asked(tokenizer, prompt):
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def generated(model, folder, prompts, **options):
    """As a user would, with nothing set but a length."""
    tokenizer, replies = transformers.AutoTokenizer.from_pretrained(folder), {}
    for prompt in prompts:
        inputs = asked(tokenizer, prompt)
        tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, **options)[
            0, inputs.input_ids.shape[1] :
        ]
        replies[prompt] = tokenizer.decode(tokens, skip_special_tokens=True)
    return replies


@torch.no_grad()
def are_ours(replies, settings):
    """Whether these are our evaluation's replies. In bfloat16, rounding may decide a near tie either way."""
    ours = evaluated(settings)
    if settings["model.dtype"] == "float32":
        return replies == ours
    tokenizer = transformers.AutoTokenizer.from_pretrained(final(settings))
    model = transformers.AutoModelForCausalLM.from_pretrained(final(settings))

    def nearly_greedy(prompt, reply):
        if len(reply) == NEW_TOKENS or tokenizer.eos_token_id in reply:
            return {tokenizer.decode(reply, skip_special_tokens=True)}
        logits = model(torch.tensor([prompt + reply])).logits[0, -1]
        best = (logits > logits.max() - NEAR_TIE).nonzero()[:, 0].tolist()
        return {text for token in best for text in nearly_greedy(prompt, [*reply, token])}

    return all(
        {ours[prompt], replies[prompt]} <= nearly_greedy(asked(tokenizer, prompt).input_ids[0].tolist(), [])
        for prompt in ours
    )


def assert_same_replies_in_transformers_and_peft(settings):
    folder, original, ours = final(settings), settings["model.name"], evaluated(settings)
    own_class = getattr(transformers, transformers.AutoConfig.from_pretrained(original).architectures[0])
    if not settings.get("trainer.lora.rank"):
        for loader in (own_class, transformers.AutoModelForCausalLM):
            assert are_ours(generated(loader.from_pretrained(folder), folder, ours), settings)
        return
    generation = transformers.GenerationConfig.from_pretrained(folder)
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        peft.PeftModel.from_pretrained(own_class.from_pretrained(original), folder),
        transformers.AutoModelForCausalLM.from_pretrained(folder),
    ):
        assert are_ours(generated(model, folder, ours, generation_config=generation), settings)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Trains once for each set of settings, under the umask 027."""
    runs = {}

    def trained(original, **changes):
        if (key := repr((original, changes))) not in runs:
            folder, umask = tmp_path_factory.mktemp("trained"), os.umask(0o027)
            redis, runs[key] = RedisServer(folder), settings_for(original, folder, changes)
            try:
                asyncio.run(run_here(runs[key], redis))
            finally:
                os.umask(umask)
                redis.stop()
        return runs[key]

    return trained


@pytest.fixture(scope="module")
def base_runs(trained, tmp_path_factory):
    """A full run and a LoRA run, in which a base model learns to say 7."""
    base = scripted_models.base_chatml(tmp_path_factory.mktemp("base"))
    return [trained(base, **TO_SEVEN | {"trainer.steps": 2}), trained(base, **TO_SEVEN | LORA | GENTLY)]


@pytest.fixture(scope="module")
def lora_run(trained, model):
    return trained(model, **LORA)


def test_a_base_models_final_stops_where_training_did(base_runs):
    for settings in base_runs:
        assert [set(evaluated(settings, step).values()) for step in (0, None)] == [{"8"}, {"7"}]
        assert_same_replies_in_transformers_and_peft(settings)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_an_adapter_applies_to_both_classes_of_a_model_with_a_vision_tower(tmp_path):
    """Only vLLM can play this model, so the adapter is random here. test_vllm_models.py trains one."""
    original, tokens = checkpoints.qwen3_5(tmp_path / "original"), list(range(3, 30))
    config = build({"model.name": original, "trainer.lora.rank": 4})
    ours = FrozenModel(config, None)
    for weight in ours.weights.values():
        torch.nn.init.normal_(weight, std=0.1)
    (folder := tmp_path / "adapter").mkdir()
    ours.save_weights(folder, "float32")
    Export(config, tiny.tokenizer(), (2,)).complete(folder)
    expected = pytest.approx(ours.probe(tokens).logprobs, abs=1e-4)
    whole = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(original)
    assert tiny.plain_logprobs(whole, tokens).tolist() != expected
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(folder),
        peft.PeftModel.from_pretrained(whole, folder),
    ):
        assert tiny.plain_logprobs(model, tokens).tolist() == expected
    saved = find_model(str(folder), config.trainer.lora)
    config = build({"model.name": saved.base, "trainer.lora": msgspec.to_builtins(saved.lora)})
    assert FrozenModel(config, saved.weights).probe(tokens).logprobs == expected


def test_final_has_none_of_the_originals_penalties(trained, model):
    settings = trained(model, **{"trainer.lr": 1e-2})
    assert_same_replies_in_transformers_and_peft(settings)
    assert "repetition_penalty" not in (final(settings) / "generation_config.json").read_text()


async def test_tokenizer_files_are_copied_as_they_are(model, tmp_path, redis):
    """Transformers 4 cannot load the class that version 5 would write in their place."""
    original = Path(shutil.copytree(model, tmp_path / "original"))
    config = json.loads((original / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.TEMPLATE}
    (original / "tokenizer_config.json").write_text(json.dumps(config))
    (original / "chat_template.jinja").unlink()
    (original / "special_tokens_map.json").write_text('{"eos_token": "<|close|>"}')
    (original / "tokenizer.model.v3").write_text("for another library")
    await run_here(tiny_settings(str(original), tmp_path, {"trainer.steps": 1}), redis)
    for folder in ("final", "checkpoints/step-000001/model"):
        for name in (
            "tokenizer.json",
            "tokenizer_config.json",
            "tokenizer.model.v3",
            "special_tokens_map.json",
        ):
            assert (tmp_path / "run" / folder / name).read_bytes() == (original / name).read_bytes()
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "run/final")
    assert (generation.do_sample, generation.temperature, generation.top_k, generation.top_p) == (
        True,
        1,
        0,
        1,
    )


def test_tokenizer_files_come_from_whichever_revision_has_them_or_the_run_is_refused(
    model, tmp_path, monkeypatch
):
    """When a model's `main` moves, the Hub's cache gains a folder with only the files that were fetched since."""
    newer, final = tmp_path / "newer", tmp_path / "final"
    newer.mkdir(), final.mkdir(), shutil.copy(Path(model, "config.json"), newer)
    revisions, config = [newer, Path(model)], build({"model.name": "someone/model"})

    def cached_file(_name, file, **_):
        return next((str(folder / file) for folder in revisions if (folder / file).exists()), None)

    monkeypatch.setattr("transformers.utils.hub.cached_file", cached_file)
    Export(config, tiny.tokenizer(), (2,)).complete(final)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        assert (final / name).read_bytes() == Path(model, name).read_bytes()
    revisions.pop()
    with pytest.raises(ConfigError, match="tokenizer's files of someone/model"):
        Export(config, tiny.tokenizer(), (2,))


def test_final_has_the_chat_template_that_the_run_was_given(trained, model, tmp_path):
    (tmp_path / "mine.jinja").write_text("Be brief. " + tiny.TEMPLATE)
    settings = trained(model, **{"generator.chat_template": str(tmp_path / "mine.jinja")})
    assert_same_replies_in_transformers_and_peft(settings)
    with pytest.raises(ConfigError, match="Cannot resume .*generator.chat_template was"):
        check(build(settings | {"generator.chat_template": "none"}))


def test_files_get_the_mode_of_the_umask(base_runs):
    for settings in base_runs:
        files = [path for path in Path(settings["run.dir"]).glob("[!.]*/**/*") if path.is_file()]
        assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}


def assert_same_replies_on_plain_vllm(full, adapted, folder):
    """The adapter was trained on the full run's final/, so one server has both."""
    flags = [*CPU_FLAGS, "--host", "127.0.0.1", "--max-model-len", "256", "--language-model-only"]
    flags += ["--served-model-name", "full", "--enable-lora", "--lora-modules", f"adapted={final(adapted)}"]
    flags += ["--dtype", full["model.dtype"]]
    environment = CPU_ENVIRONMENT | NO_COMPILING | {"VLLM_NO_USAGE_STATS": "1"}
    server = VllmServer(f"--model={final(full)}", folder, *flags, module=ENTRY, **environment)
    try:
        server.ready()
        for name, settings in (("full", full), ("adapted", adapted)):
            assert are_ours({prompt: ask(server, name, prompt) for prompt in evaluated(settings)}, settings)
    finally:
        server.stop()
    assert not are_ours(evaluated(full), adapted)


def ask(server, model, prompt):
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": NEW_TOKENS}
    request = urllib.request.Request(
        f"{server.url}/v1/chat/completions",
        json.dumps(body | {"model": model}).encode(),
        {"Content-Type": "application/json"},
    )
    with urllib.request.urlopen(request, timeout=200) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


@pytest.mark.vllm
def test_a_base_models_final_gives_our_replies_on_plain_vllm(trained, base_runs, tmp_path):
    changes = TO_SEVEN | LORA | GENTLY | {"env.args": {"digit": "8"}, "trainer.steps": 12}
    assert_same_replies_on_plain_vllm(base_runs[0], trained(str(final(base_runs[0])), **changes), tmp_path)


async def test_an_extension_keeps_the_earlier_model_and_a_run_without_checkpoints_does_not_start_again(
    model, tmp_path, redis
):
    kept = {"trainer.keep_checkpoints": 100, "run.episodes_mb": 5000}
    settings, run = tiny_settings(model, tmp_path, {"trainer.checkpoint_every": 1}), tmp_path / "run"
    await run_here(settings | kept | {"trainer.steps": 3}, redis)
    (run / "final/notes.txt").write_text("mine")
    before = {path.name: path.read_bytes() for path in (run / "final").iterdir()}
    await run_here(settings, redis)
    assert {path.name: path.read_bytes() for path in (run / "final-step-3").iterdir()} == before
    assert (run / "final/model.safetensors").read_bytes() != before["model.safetensors"]

    assert len(list((run / "checkpoints").iterdir())) == 4
    assert from_arguments([str(run / "config.toml")]).run.episodes_mb == 5000
    await run_here(settings | {"trainer.steps": 5, "trainer.keep_checkpoints": 1}, redis)
    assert len(list((run / "checkpoints").iterdir())) == 1

    shutil.rmtree(run / "checkpoints")
    before = {path: path.stat().st_mtime_ns for path in run.rglob("*")}
    with pytest.raises(ConfigError, match="has a trained model, and no checkpoint.* set model.name = "):
        await run_here(settings | {"trainer.steps": 9}, redis)
    assert {path: path.stat().st_mtime_ns for path in run.rglob("*")} == before


async def test_final_is_saved_before_the_last_evaluation(model, tmp_path, redis):
    class FailsInTheLastEvaluation(Recorded):
        async def generate(self, request):
            if self.syncs[-1][0] == 2 and request.seed:
                raise SaltstreamError("The engine has gone")
            return await super().generate(request)

    settings = settings_for(model, tmp_path, {"env.retries": 0})
    with pytest.raises(SaltstreamError, match="has gone"):
        await run_here(settings, redis, FailsInTheLastEvaluation)
    assert [line["step"] for line in lines(settings, "eval")] == [0]
    (final(settings) / "notes.txt").write_text("mine")
    await run_here(settings, redis)
    assert (final(settings) / "notes.txt").exists() and not list(tmp_path.glob("run/final-*"))
    assert_same_replies_in_transformers_and_peft(settings)


async def test_training_goes_on_from_an_adapter_in_model_name(lora_run, tmp_path, redis):
    settings = settings_for(str(final(lora_run)), tmp_path, {"trainer.kl_coef": 0.1, "trainer.steps": 1})
    await run_here(settings, redis)
    await run_here(settings | {"trainer.steps": 2}, redis)
    assert evaluated(settings, 0) == evaluated(lora_run)
    first, second = (line["kl"] for line in lines(settings, "metrics"))
    assert first < 1e-6 < second  # the KL term is to the model that this run began with
    before, after = (load_file(final(run) / "adapter_model.safetensors") for run in (lora_run, settings))
    assert all(0 < (after[name] - before[name]).abs().max() < 0.01 for name in before)

    again = await asyncio.to_thread(check, from_arguments([f"{tmp_path}/run/config.toml"]))
    assert again.config.trainer.lora.start_from == str(final(lora_run))
    with pytest.raises(ConfigError, match="has trainer.lora.rank = 8, not 4"):
        check(build(settings | {"trainer.lora.rank": 4}))
    with pytest.raises(ConfigError, match="Cannot resume .*start_from has changed"):
        check(build(settings | {"model.name": str(final(settings))}))


async def test_an_adapter_is_not_evaluated_on_other_weights_than_it_was_trained_on(versions, tmp_path, redis):
    base = shutil.copytree(versions[0], tmp_path / "base")
    settings = settings_for(str(base), tmp_path, LORA | {"trainer.steps": 1})
    await run_here(settings, redis)
    shutil.copytree(versions[1], base, dirs_exist_ok=True)
    with pytest.raises(ConfigError, match="was trained on other weights"):
        evaluate_model(build(settings | {"model.name": str(final(settings))}))


def test_merged_weights_with_an_adapter_beside_them_are_refused(lora_run, model, tmp_path):
    mixed = shutil.copytree(model, shutil.copytree(final(lora_run), tmp_path / "mixed"), dirs_exist_ok=True)
    for command in (check, evaluate_model):
        with pytest.raises(ConfigError, match=r"model.safetensors.*adapter_config.json and adapter_model"):
            command(build(settings_for(str(mixed), tmp_path)))


@pytest.mark.parametrize(
    "options",
    [{"init_lora_weights": "pissa"}, {"use_dora": True}, {"layer_replication": [[0, 2], [1, 2]]}],
    ids=min,
)
def test_an_adapter_that_is_not_plain_lora_is_refused(model, tmp_path, options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], **options)
    peft.get_peft_model(tiny.plain_model(model), config).save_pretrained(tmp_path / "adapter")
    for command in (check, evaluate_model):
        with pytest.raises(ConfigError, match=f"not plain LoRA, since it has {min(options)} = "):
            command(build(settings_for(str(tmp_path / "adapter"), tmp_path)))


def test_each_target_that_matches_no_layer_is_named(model, tmp_path):
    targets = {"trainer.lora.target_modules": ["q_proj", "c_attn", "layers.1.mlp.up_proj", "proj"]}
    with pytest.raises(ConfigError, match=r"no layer is named c_attn, proj\."):
        check(build(settings_for(model, tmp_path, LORA | targets)))
