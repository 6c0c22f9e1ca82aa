"""Placement and budgets, for real models' shapes on described GPUs."""

import tomllib
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.gpu.shapes import QWEN_1_5B, TINY, as_samples, random_model, random_tokens
from buffer.errors import ConfigError
from rollout.engines.embedded.kv_store import USABLE, slots_that_fit
from rollout.model import allocator
from rollout.model.devices import GB
from rollout.model.models import ATTENTION
from tests.support.runs import ASYNC, run_here, tiny_settings
from trainer.compute.footprint import empty_model, footprint
from trainer.config.parse import build
from trainer.distributed.ranks import Ranks
from trainer.launch import preflight, supervisor, workers
from trainer.launch.budgets import PROCESS_BYTES
from trainer.launch.dry_run import dry_run
from trainer.launch.gpus import Gpus
from trainer.launch.placement import place_on_gpus, with_precision
from trainer.launch.run import check
from trainer.learner.learner import Learner
from trainer.prefix_tree.packing import largest_tree, pack_trees

QWEN_7B = QWEN_1_5B | {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28}
QWEN_7B |= {"num_key_value_heads": 4, "tie_word_embeddings": False}

# Qwen3 by size: hidden size, intermediate size, layers and query heads.
QWEN3 = {
    "0.6B": (1024, 3072, 28, 16),
    "1.7B": (2048, 6144, 28, 16),
    "4B": (2560, 9728, 36, 32),
    "8B": (4096, 12288, 36, 32),
}
BOUND, CONTEXT, LORA = f"{ASYNC}.max_staleness_steps", "generator.max_context_tokens", "trainer.lora.rank"


def cards(count=1, gb=80, **changes):
    free, total = int((gb - 1) * GB), int(gb * GB)
    return Gpus(
        **{"count": count, "name": "card", "free": free, "total": total, "has_bfloat16": True} | changes
    )


H100, RTX_4090, T4 = cards(gb=79.2), cards(gb=23.6), cards(gb=14.6, free=int(14.4 * GB), has_bfloat16=False)


@cache
def qwen3(size, rank):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(
        zip(names, QWEN3[size], strict=True), num_key_value_heads=8, tie_word_embeddings=size != "8B"
    )
    return empty_model(transformers.Qwen3Config(**shape), build({"model.name": "m", LORA: rank}).trainer.lora)


def placed(gpus, shape=QWEN_1_5B, settings=None):
    config = with_precision(build({"model.name": "m", CONTEXT: 4096} | (settings or {})), gpus)
    lora = config.trainer.lora
    model = (
        qwen3(shape, lora.rank)
        if shape in list(QWEN3)
        else empty_model(transformers.Qwen2Config(**shape), lora)
    )
    size = footprint(model, config, gpus.local_ranks)
    return *place_on_gpus(config, gpus, size), size


def pass_bytes(size, tokens, recomputed):
    layers = size.layers if recomputed is True else int(recomputed)
    return size.trainer + (size.head(layers) + tokens * size.token(layers)) / USABLE


def assert_holds_the_longest_episode(gpus, config, placement, size):
    """On one GPU, whoever's turn it is."""
    context, chosen = config.generator.max_context_tokens, config.trainer
    trainer, engines = (
        placement.trainer_shares[0] * gpus.total,
        [e.share * gpus.total for e in placement.engines],
    )
    room = gpus.free - len(engines) * PROCESS_BYTES + 1
    if placement.takes_turns:
        assert not chosen.fully_async.is_async
        assert trainer <= room and size.trainer - size.gradients + sum(engines) <= room
    else:
        assert trainer + sum(engines) <= room
    largest = max(chosen.micro_batch_tokens, largest_tree(context))
    assert pass_bytes(size, largest, chosen.activation_checkpointing) <= trainer + 1
    spare = USABLE * (engines[0] - size.engine_weights) - size.engine_workspace
    assert spare >= placement.engines[0].cache_bytes >= context * size.kv_token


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


@pytest.mark.parametrize("engine", [{}, {"engine.devices": [0]}], ids=["embedded", "vllm"])
@pytest.mark.parametrize(
    ("gpus", "shape", "changes"),
    [
        (H100, "4B", {}),
        (H100, "8B", {LORA: 16, CONTEXT: 32768}),
        (H100, "8B", {LORA: 16, CONTEXT: 32768, BOUND: 1}),
        (RTX_4090, "1.7B", {LORA: 16}),
        (RTX_4090, "1.7B", {LORA: 16, BOUND: 1}),
        (RTX_4090, "4B", {LORA: 16}),
        (cards(gb=48), "1.7B", {"generator.workers": 2}),
    ],
)
def test_the_likeliest_first_runs_are_accepted_and_hold_their_longest_episode(engine, gpus, shape, changes):
    assert_holds_the_longest_episode(gpus, *placed(gpus, shape, engine | changes))


def test_a_card_without_bfloat16_trains_in_float32():
    config, placement, size = placed(T4, "0.6B")
    assert config.trainer.compute_dtype == config.model.dtype == "float32"
    assert_holds_the_longest_episode(T4, config, placement, size)


@settings(max_examples=150)
@given(
    gb=st.floats(12, 140),
    shape=st.sampled_from(list(QWEN3)),
    changes=st.fixed_dictionaries(
        {
            LORA: st.sampled_from([0, 16]),
            CONTEXT: st.integers(256, 40000),
            BOUND: st.sampled_from([0, 2]),
            "generator.workers": st.integers(1, 2),
            "engine.devices": st.sampled_from([[], [0]]),
        }
    ),
)
def test_any_accepted_plan_holds_its_longest_episode_and_recomputes_no_more_than_it_must(gb, shape, changes):
    gpus = cards(gb=gb)
    try:
        config, placement, size = placed(gpus, shape, changes)
    except ConfigError as error:
        assert "Free some memory" in str(error)
        return
    assert_holds_the_longest_episode(gpus, config, placement, size)
    if recomputed := config.trainer.activation_checkpointing:
        fewer = (size.layers if recomputed is True else recomputed) - 1
        useful = max(2048, largest_tree(changes[CONTEXT]))
        assert pass_bytes(size, useful, fewer) > placement.trainer_shares[0] * gpus.total - 1


@pytest.mark.parametrize(
    ("shape", "changes", "turns"),
    [
        ("4B", {}, True),
        (TINY, {}, False),
        ("1.7B", {BOUND: 1}, False),
        ("1.7B", {"engine.memory_share": 0.2}, False),
    ],
)
def test_only_synchronous_training_that_is_short_of_memory_takes_turns(shape, changes, turns):
    assert placed(H100, shape, changes)[1].takes_turns == turns


def test_a_tiny_models_engine_has_room_beside_what_cublas_allocates():
    _, placement, size = placed(cards(), TINY, {"generator.max_context_tokens": 64})
    spare = USABLE * (placement.engines[0].share * 80 * GB - size.engine_weights - 64 * 2**20)
    assert slots_that_fit(spare - size.engine_workspace, size.kv_token, 64) >= 8 * 8 * 64


@pytest.mark.parametrize("name", ["gemma4_text", "gemma3n_text", "qwen3_5_text", "mamba", "gpt2", "gpt_oss"])
def test_models_with_unusual_configs_have_a_footprint(name):
    config = with_precision(build({"model.name": "m"}), cards())
    size = footprint(empty_model(transformers.AutoConfig.for_model(name), config.trainer.lora), config, 1)
    assert 0 < size.token(size.layers) < size.token(0) < size.engine_weights < size.trainer


def test_recomputation_is_chosen_only_when_memory_is_short():
    cases = (("1.7B", {}), ("1.7B", {BOUND: 1}), ("4B", {}))
    roomy, tight, cramped = (placed(H100, *case)[0].trainer.activation_checkpointing for case in cases)
    assert roomy is False and tight is not True and 0 < tight < 14 < cramped < 36
    given = {"trainer.activation_checkpointing": False, "trainer.micro_batch_tokens": 777}
    chosen = placed(cards(gb=64), settings=given)[0].trainer
    assert (chosen.activation_checkpointing, chosen.micro_batch_tokens) == (False, 777)


@pytest.mark.parametrize(
    ("gpus", "settings", "engines", "shared"),
    [
        (cards(8, local_ranks=4), {}, [(gpu, None) for gpu in "4567"], []),
        (cards(4, taken={1, 3}), {}, [("2", None)], []),
        (cards(2, taken={1}), {"engine.memory_share": 0.3}, [("0", 0.3)], [0]),
        (cards(2, local_ranks=2), {"engine.memory_share": 0.3}, [("0", 0.3), ("1", 0.3)], [0, 1]),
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
    assert list(placement.trainer_shares) == shared and placement.workers == max(len(engines), 1)


@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        (QWEN_7B, {}, r"needs 1\d\d\.\d GB.*beside.*trainer.lora.rank"),
        ("4B", {BOUND: 1}, r"Synchronous training \(.*\) would fit"),
        ("8B", {LORA: 16, CONTEXT: 131072}, "GB for an episode of 131,072 tokens"),
        (QWEN_1_5B, {"engine.memory_share": 0.9}, "lower engine.memory_share"),
        ("8B", {LORA: 8, "engine.memory_share": 0.1}, "Raise engine.memory_share to 0.2"),
        (
            "8B",
            {LORA: 8, CONTEXT: 8192, "trainer.activation_checkpointing": False},
            "Unsetting trainer.activ",
        ),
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


@pytest.mark.parametrize("recomputed", [0, 3])
def test_the_estimate_of_activations_is_a_little_over_what_a_pass_stores(recomputed):
    shape, meta, stored = QWEN_1_5B | {"num_hidden_layers": 8}, torch.device("meta"), {}
    config, _, size = placed(cards(), shape, {"trainer.activation_checkpointing": recomputed})
    learner = Learner(
        random_model(shape, meta, torch.float32, ATTENTION), config.trainer, 1.0, ranks=Ranks(meta)
    )
    (tree,) = pack_trees(as_samples(random_tokens(1, 512, 512, 1000), 1, 1000), 10**9)

    def keep(tensor):
        if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
            stored[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        learner.sharded_model.logprobs(tree, 1.0)
    assert (
        1
        < size.token(recomputed) * len(tree.tokens) / sum(storage.nbytes() for storage in stored.values())
        < 1.4
    )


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


def test_vllm_beside_the_trainer_is_told_its_cache_size_and_that_it_will_sleep(tmp_path):
    config, placement, _ = placed(cards(2), "4B", {"engine.devices": [0, 1]})
    own = workers.OwnWorkers(
        config, placement, SimpleNamespace(path=tmp_path), "", SimpleNamespace(taken=0), 1
    )
    beside, apart = (" ".join(server.command) for server in own.servers)
    assert f"--kv-cache-memory-bytes {placement.engines[0].cache_bytes} --enable-sleep-mode" in beside
    assert "--kv-cache" not in apart and "sleep" not in apart
    assert ["--takes-turns" in worker.command for worker in own.workers] == [True, False]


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
