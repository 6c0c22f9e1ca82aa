"""Puts the trainer and its engines on the GPUs, divides their memory, and fills in the settings that follow.

Only `find_gpus` looks at the machine. The decisions are pure functions of what it found.
"""

import argparse
import dataclasses
import os
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

import torch
from msgspec.structs import replace

from buffer.errors import ConfigError
from rollout.engines.embedded.kv_store import USABLE
from rollout.modeling.devices import GB
from rollout.settings import Dtype
from trainer.learning.learner import MORE_MEMORY
from trainer.model.footprint import Footprint
from trainer.settings import CPU_MICRO_BATCH, Config

PROCESS_BYTES = int(0.7 * GB)  # what CUDA takes for each process, outside its budget
LIBRARY_BYTES = GB // 4  # what cuBLAS and the like take inside it, before an engine sizes its cache
SHORTEST_PASS = 2048  # in tokens. A shorter pass leaves the GPU idle
LONGEST_PASS = 32768  # a longer one gains nothing


@dataclass(frozen=True)
class Gpus:
    """The visible GPUs, all assumed to be like the first. The trainer's ranks use them from 0 upwards."""

    count: int
    name: str
    free: int
    total: int
    has_bfloat16: bool
    local_ranks: int = 1


@dataclass(frozen=True)
class EnginePlace:
    devices: str  # "cpu", or GPU numbers with commas between them
    share: float | None = None  # its fraction of each GPU's memory. None if it shares them with nobody
    # It gives its memory up while the trainer computes. `share` is then its limit while it generates.
    takes_turns: bool = False


@dataclass(frozen=True)
class Placement:
    engines: list[EnginePlace] = field(default_factory=list)  # the trainer's vLLM servers or embedded engines
    trainer_shares: dict[int, float] = field(default_factory=dict)  # for each GPU that an engine uses too
    summary: str = "everything that the trainer starts runs on the CPU"
    # The trainer frees gradients and activations while engines generate. Its shares are its limits while it computes.
    takes_turns: bool = False


def find_gpus() -> Gpus | None:
    if not torch.cuda.is_available():
        return None
    free, total = torch.cuda.mem_get_info()
    return Gpus(
        count=torch.cuda.device_count(),
        name=torch.cuda.get_device_name(),
        free=free + torch.cuda.memory_reserved() - torch.cuda.memory_allocated(),
        total=total,
        has_bfloat16=torch.cuda.is_bf16_supported(including_emulation=False),
        local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )


def with_precision(config: Config, gpus: Gpus | None, earlier: tuple[Dtype, Dtype] | None = None) -> Config:
    """Resolve `trainer.compute_dtype` and `model.dtype`. `earlier` has those of the run that is being resumed."""
    native: Dtype = "bfloat16" if gpus and gpus.has_bfloat16 else "float32"
    usual_compute, usual_published = earlier or (native, native)
    # The probe checks float32 weights to float32's precision, which a trainer in bfloat16 could not meet.
    default_compute: Dtype = "float32" if config.model.dtype == "float32" else usual_compute
    compute = config.trainer.compute_dtype or default_compute
    published = config.model.dtype or ("bfloat16" if compute == "bfloat16" else usual_published)
    return replace(
        config,
        trainer=replace(config.trainer, compute_dtype=compute),
        model=replace(config.model, dtype=published),
    )


def place_on_cpu(config: Config) -> tuple[Config, Placement]:
    engines = [EnginePlace(str(devices)) for devices in config.engine.devices]
    return _with_passes(config, CPU_MICRO_BATCH, recompute=False), Placement(engines)


def place_on_gpus(config: Config, gpus: Gpus, needs: Footprint) -> tuple[Config, Placement]:
    own = [str(number) for number in range(gpus.local_ranks)]
    engines = _engine_devices(config, gpus)
    engines_on = Counter(gpu for devices in engines for gpu in devices if gpu != "cpu")
    colocated = [devices for devices in engines if set(devices) & set(own)]
    budget, share = float(gpus.free), 0.0
    if colocated:
        sharers = max(engines_on[gpu] for gpu in own)
        budget -= sharers * (PROCESS_BYTES + (needs.largest_layer if config.engine.devices else 0))
        share = _engine_bytes(config, gpus, needs, budget, sharers, min(map(len, colocated))) / gpus.total
        budget -= sharers * share * gpus.total
    if budget < needs.trainer:
        beside = f", beside {gpus.free / GB - budget / GB:.1f} GB for generation" if colocated else ""
        raise ConfigError(
            f"The trainer needs {needs.trainer / GB:.1f} GB for weights and optimizer{beside}, and the {gpus.name} has "
            f"{gpus.free / GB:.1f} GB free. Free some, {MORE_MEMORY}"
        )

    places, parts = [], [f"trainer on GPU {','.join(own)} with {budget / GB:.1f} GB"]
    for devices in engines:
        sharers = max(engines_on[gpu] for gpu in devices)
        fraction = share if devices in colocated else _even_share(sharers)
        places.append(EnginePlace(",".join(devices), fraction))
        where = "the CPU" if devices == ["cpu"] else f"GPU {places[-1].devices}"
        amount = f" with {fraction * gpus.total / GB:.1f} GB" if fraction else ""
        parts.append(f"{'vLLM' if config.engine.devices else 'embedded engine'} on {where}{amount}")
    summary = f"{gpus.count} x {gpus.name} of {gpus.total / GB:.0f} GB: {'; '.join(parts)}"
    shares = {int(gpu): budget / gpus.total for gpu in own if engines_on[gpu]}
    return _fit_passes(config, needs, USABLE * (budget - needs.trainer)), Placement(places, shares, summary)


def place_engines(config: Config, gpus: Gpus) -> Placement:
    """With no trainer, the engines have the GPUs to themselves."""
    engines = _engine_devices(config, dataclasses.replace(gpus, local_ranks=0))
    engines_on = Counter(gpu for devices in engines for gpu in devices if gpu != "cpu")
    places = [
        EnginePlace(",".join(each), _even_share(max(engines_on[gpu] for gpu in each))) for each in engines
    ]
    where = "; ".join(place.devices for place in places) or "other servers"
    return Placement(places, summary=f"{gpus.count} x {gpus.name}, with engines on {where}")


def _even_share(engines: int) -> float | None:
    """Of a GPU that only engines use."""
    return 0.85 / engines if engines > 1 else None


def _engine_devices(config: Config, gpus: Gpus) -> list[list[str]]:
    """Embedded engines take the GPUs that the trainer leaves, and share its own if there are none."""
    if config.engine.devices or config.engine.urls:
        named = [str(devices).split(",") for devices in config.engine.devices]
        if absent := [gpu for gpu in chain(*named) if gpu.isdecimal() and int(gpu) >= gpus.count]:
            raise ConfigError(
                f"engine.devices has GPU {absent[0]}, and {gpus.count} are visible. Count them from 0."
            )
        return named
    free = range(gpus.local_ranks, gpus.count) or range(gpus.count)
    return [[str(free[index % len(free)])] for index in range(config.generator.workers or 0)]


def _engine_bytes(
    config: Config, gpus: Gpus, needs: Footprint, available: float, sharers: int, split: int
) -> float:
    """The budget of each of the `sharers` engines on a trainer's GPU. Its weights are split over `split` GPUs.

    Its KV cache holds all the episodes that can be in flight, but takes at most half of what is left over.
    """
    if config.engine.memory_share:
        return config.engine.memory_share * gpus.total / sharers
    if given := _vllm_share(config.engine.vllm_args):
        return given * gpus.total
    context, settings = config.generator.max_context_tokens or 0, config.trainer
    admitted = settings.batch_size * (settings.fully_async.max_staleness_steps + 1)
    groups = min(admitted, config.generator.max_groups)
    wanted = groups * config.generator.n_samples_per_prompt * context * needs.kv_token / split
    fixed = needs.engine_weights / split + needs.engine_workspace / USABLE + LIBRARY_BYTES
    spare = (available - needs.trainer - needs.recomputed_head) / sharers - fixed
    cache = min(wanted, USABLE * spare / 2)
    if config.engine.cache_tokens and not config.engine.devices:
        cache = config.engine.cache_tokens * needs.kv_token
    return fixed + max(cache, 2 * context * needs.kv_token) / USABLE


def _vllm_share(arguments: list[str]) -> float | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--gpu-memory-utilization", "--gpu_memory_utilization", dest="share", type=float)
    try:
        return parser.parse_known_args(arguments)[0].share  # type: ignore[no-any-return]
    except argparse.ArgumentError as error:
        raise ConfigError(f"engine.vllm_args is not valid: {error}. Give a fraction, such as 0.3.") from None


def _fit_passes(config: Config, needs: Footprint, spare: float) -> Config:
    """Recomputation costs a third more time, so it is used only if a useful pass would not fit without it."""
    settings, context = config.trainer, config.generator.max_context_tokens or 0
    stored = (spare - needs.head) / needs.token
    recompute = settings.activation_checkpointing
    if recompute is None:
        recompute = stored < max(settings.micro_batch_tokens or SHORTEST_PASS, 1.25 * context)
    fit = (spare - needs.recomputed_head) / needs.recomputed_token if recompute else stored
    return _with_passes(config, max(256, min(int(fit) // 256 * 256, LONGEST_PASS)), recompute=recompute)


def _with_passes(config: Config, tokens: int, *, recompute: bool) -> Config:
    """Fill in the pass size and recomputation, unless the user has set them."""
    given = config.trainer
    if given.activation_checkpointing is not None:
        recompute = given.activation_checkpointing
    tokens = given.micro_batch_tokens or tokens
    chosen = replace(given, micro_batch_tokens=tokens, activation_checkpointing=recompute)
    return replace(config, trainer=chosen)
