"""Placement and budgets, for real models' shapes on described GPUs."""

import tomllib
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

from benchmarks.gpu.shapes import QWEN_1_5B, TINY, as_samples, random_model, random_tokens
from buffer.errors import ConfigError
from rollout.engines.embedded.kv_store import USABLE, slots_that_fit
from rollout.modeling import allocator
from rollout.modeling.devices import GB
from rollout.modeling.models import ATTENTION
from tests.support.runs import ASYNC, run_here, tiny_settings
from trainer.config.parse import build
from trainer.distributed.ranks import Ranks
from trainer.launch import preflight, supervisor, workers
from trainer.launch.dry_run import dry_run
from trainer.launch.placement import PROCESS_BYTES, Gpus, place_on_gpus, with_precision
from trainer.launch.run import check
from trainer.learning.learner import Learner
from trainer.model.footprint import empty_model, footprint
from trainer.prefix_tree.packing import pack_trees

QWEN_7B = QWEN_1_5B | {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
QWEN_7B |= {"num_key_value_heads": 4, "tie_word_embeddings": False}


def cards(count=1, gb=80, **changes):
    return Gpus(
        **{"count": count, "name": "card", "free": (gb - 1) * GB, "total": gb * GB, "has_bfloat16": True}
        | changes
    )


def placed(gpus, shape=QWEN_1_5B, settings=None):
    config = with_precision(
        build({"model.name": "m", "generator.max_context_tokens": 4096} | (settings or {})), gpus
    )
    size = footprint(
        empty_model(transformers.Qwen2Config(**shape), config.trainer.lora), config, gpus.local_ranks
    )
    return *place_on_gpus(config, gpus, size), size


@pytest.mark.parametrize(
    ("gpus", "settings", "earlier", "expected"),
    [
        (None, {}, None, ("float32", "float32")),
        (None, {"trainer.compute_dtype": "bfloat16"}, None, ("bfloat16", "bfloat16")),
        (cards(), {}, None, ("bfloat16", "bfloat16")),
        (cards(has_bfloat16=False), {}, None, ("float32", "float32")),
        (cards(), {"model.dtype": "float32"}, None, ("float32", "float32")),
        (cards(), {"trainer.compute_dtype": "float32"}, None, ("float32", "bfloat16")),
        (cards(), {}, ("float32", "float32"), ("float32", "float32")),
        (None, {}, ("bfloat16", "bfloat16"), ("bfloat16", "bfloat16")),
        (cards(), {"trainer.compute_dtype": "bfloat16"}, ("float32", "float32"), ("bfloat16", "bfloat16")),
    ],
)
def test_precision_follows_the_settings_then_the_resumed_run_then_the_device(
    gpus, settings, earlier, expected
):
    config = with_precision(build({"model.name": "m"} | settings), gpus, earlier)
    assert (config.trainer.compute_dtype, config.model.dtype) == expected


@pytest.mark.parametrize("engine", [{}, {"engine.devices": [0]}, {"generator.workers": 2}])
@pytest.mark.parametrize(
    ("gb", "shape", "lora"), [(80, QWEN_1_5B, 0), (48, QWEN_1_5B, 0), (24, QWEN_1_5B, 16), (80, QWEN_7B, 16)]
)
def test_on_one_gpu_the_budgets_add_up_and_each_side_fits_in_its_own(engine, gb, shape, lora):
    gpus = cards(gb=gb)
    config, placement, size = placed(gpus, shape, engine | {"trainer.lora.rank": lora})
    trainer, engines = (
        placement.trainer_shares[0] * gpus.total,
        [e.share * gpus.total for e in placement.engines],
    )
    assert {engine.devices for engine in placement.engines} == {"0"}
    assert trainer + sum(engines) + len(engines) * PROCESS_BYTES <= gpus.free + 1
    spare = USABLE * (engines[0] - size.engine_weights) - size.engine_workspace
    assert slots_that_fit(spare, size.kv_token, 4096) >= 8000
    recompute = config.trainer.activation_checkpointing
    per_token, head = (size.recomputed_token, size.recomputed_head) if recompute else (size.token, size.head)
    assert size.trainer + head + config.trainer.micro_batch_tokens * per_token < trainer
    assert config.trainer.micro_batch_tokens >= 4096


def test_a_tiny_models_engine_has_room_beside_what_cublas_allocates():
    _, placement, size = placed(cards(), TINY, {"generator.max_context_tokens": 64})
    spare = USABLE * (placement.engines[0].share * 80 * GB - size.engine_weights - 64 * 2**20)
    assert slots_that_fit(spare - size.engine_workspace, size.kv_token, 64) >= 8 * 8 * 64


@pytest.mark.parametrize("name", ["gemma4_text", "gemma3n_text", "qwen3_5_text", "mamba", "gpt2", "gpt_oss"])
def test_models_with_unusual_configs_have_a_footprint(name):
    config = with_precision(build({"model.name": "m"}), cards())
    size = footprint(empty_model(transformers.AutoConfig.for_model(name), config.trainer.lora), config, 1)
    assert 0 < size.recomputed_token < size.token < size.engine_weights < size.trainer


def test_recomputation_is_chosen_only_when_memory_is_short():
    roomy, cramped = (placed(cards(gb=gb))[0].trainer for gb in (80, 48))
    assert (roomy.activation_checkpointing, cramped.activation_checkpointing) == (False, True)
    given = {"trainer.activation_checkpointing": False, "trainer.micro_batch_tokens": 777}
    chosen = placed(cards(gb=48), settings=given)[0].trainer
    assert (chosen.activation_checkpointing, chosen.micro_batch_tokens) == (False, 777)


@pytest.mark.parametrize(
    ("gpus", "settings", "engines", "shared"),
    [
        (cards(4), {"generator.workers": 2}, [("1", None), ("2", None)], []),
        (cards(2), {"generator.workers": 2}, [("1", 0.425), ("1", 0.425)], []),
        (cards(4, local_ranks=2), {"engine.devices": ["2,3", "cpu"]}, [("2,3", None), ("cpu", None)], []),
        (cards(2, local_ranks=2), {"engine.devices": [1], "engine.memory_share": 0.3}, [("1", 0.3)], [1]),
        (
            cards(),
            {"engine.devices": [0], "engine.vllm_args": ["--gpu_memory_utilization=0.25"]},
            [("0", 0.25)],
            [0],
        ),
        (cards(), {"engine.urls": ["http://a"]}, [], []),
    ],
)
def test_engines_take_free_gpus_and_share_only_when_they_must(gpus, settings, engines, shared):
    placement = placed(gpus, settings=settings)[1]
    assert [
        (engine.devices, engine.share and round(engine.share, 3)) for engine in placement.engines
    ] == engines
    assert list(placement.trainer_shares) == shared


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        (QWEN_7B, {}, r"needs 1\d\d\.\d GB.*beside.*trainer.lora.rank"),
        (QWEN_1_5B, {"engine.memory_share": 0.9}, "lower engine.memory_share"),
        (QWEN_1_5B, {"engine.devices": [1]}, "has GPU 1, and 1 are visible"),
        (
            QWEN_1_5B,
            {"engine.devices": [0], "engine.vllm_args": ["--gpu-memory-utilization", "half"]},
            "a fraction",
        ),
    ],
)
def test_what_cannot_fit_is_refused_with_the_setting_to_change(shape, settings, message):
    with pytest.raises(ConfigError, match=message):
        placed(cards(), shape, settings)


def test_the_estimate_of_activations_is_a_little_over_what_a_pass_stores():
    shape, meta, stored = QWEN_1_5B | {"num_hidden_layers": 8}, torch.device("meta"), {}
    config, _, size = placed(cards(), shape)
    learner = Learner(
        random_model(shape, meta, torch.float32, ATTENTION), config.trainer, 1.0, ranks=Ranks(meta)
    )
    (tree,) = pack_trees(as_samples(random_tokens(1, 512, 256, 1000), 1, 1000), 10**9)

    def keep(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            stored[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        learner.sharded_model.logprobs(tree, 1.0)
    assert 1 < size.token * len(tree.tokens) / sum(storage.nbytes() for storage in stored.values()) < 1.4


def test_check_prints_the_placement_and_the_budgets(model, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "find_gpus", lambda: cards(gb=24))
    settings = tiny_settings(model, tmp_path, {"model.dtype": "bfloat16", "engine.memory_share": 0.25})
    printed = "\n".join(dry_run(check(build(settings))))
    assert "1 x card of 24 GB: trainer on GPU 0 with 16.3 GB; embedded engine on GPU 0 with 6.0 GB" in printed
    assert "bfloat16, in passes of 32,768 tokens, without recomputation" in printed


@pytest.mark.parametrize(
    ("settings", "flag"), [({}, "--memory-share"), ({"engine.devices": [0]}, "--gpu-memory-utilization")]
)
async def test_an_engine_is_started_on_its_gpu_with_its_share(tmp_path, monkeypatch, settings, flag):
    class Started(Exception):
        pass

    def child(service):
        command = service.command
        raise Started(service.environment["CUDA_VISIBLE_DEVICES"], float(command[command.index(flag) + 1]))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    monkeypatch.setattr(supervisor, "_Child", child)
    config, placement, _ = placed(cards(), settings=settings | {"engine.memory_share": 0.25})
    folder = SimpleNamespace(path=tmp_path, writing=nullcontext)
    own = workers.OwnWorkers(config, placement, folder, "redis://", SimpleNamespace(taken=0), 1)
    own.trainer_loaded.set()
    with pytest.raises(Started) as started:
        await supervisor.supervise([*own.servers, *own.workers][0], folder)
    assert started.value.args == ("5", 0.25)


async def test_a_resumed_run_keeps_its_precision(model, tmp_path, redis):
    settings = tiny_settings(model, tmp_path, {f"{ASYNC}.max_staleness_steps": 1})
    del settings["model.dtype"]
    await run_here(settings | {"trainer.steps": 1, "trainer.compute_dtype": "bfloat16"}, redis)
    (engine,) = await run_here(settings | {"trainer.steps": 2}, redis)
    stored = tomllib.loads(Path(settings["run.dir"], "config.toml").read_text())
    assert (
        stored["trainer"]["compute_dtype"]
        == stored["model"]["dtype"]
        == (await engine.status()).dtype
        == "bfloat16"
    )


@pytest.mark.parametrize("gpu", [False, True])
def test_the_allocator_is_tuned_only_without_a_gpu(monkeypatch, gpu):
    calls = []
    monkeypatch.setattr(allocator, "_GPU_DRIVERS", ("/",))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", ""))
    monkeypatch.setattr(
        allocator.ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=lambda *args: calls.append(args))
    )
    allocator.keep_freed_memory()
    assert bool(calls) != gpu
