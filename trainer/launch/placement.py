"""Puts the trainer and its engines on the GPUs, and fills in the settings that follow."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain

from msgspec.structs import replace

from buffer.errors import ConfigError
from rollout.model.devices import GB
from rollout.settings import Dtype
from trainer.compute.footprint import Footprint
from trainer.launch.budgets import Planner
from trainer.launch.gpus import Gpus
from trainer.settings import CPU_MICRO_BATCH, Config


@dataclass(frozen=True)
class EnginePlace:
    devices: str  # "cpu", or GPU numbers with commas between them
    share: float | None = None  # its fraction of each GPU's memory. None if it shares them with nobody
    cache_bytes: int | None = None  # for KV, on each GPU. It is set where the trainer uses one of them too
    # It gives its memory up while the trainer computes. `share` is then its limit while it generates.
    takes_turns: bool = False


@dataclass(frozen=True)
class Placement:
    workers: int  # that the trainer starts
    engines: list[EnginePlace] = field(default_factory=list)  # the trainer's vLLM servers or embedded engines
    trainer_shares: dict[int, float] = field(default_factory=dict)  # for each GPU that an engine uses too
    summary: str = "everything that the trainer starts runs on the CPU"

    @property
    def takes_turns(self) -> bool:
        """Whether the trainer frees its gradients and activations while engines generate."""
        return any(engine.takes_turns for engine in self.engines)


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
    return _with_passes(config, CPU_MICRO_BATCH, False), Placement(_workers(config, 1), engines)


def place_on_gpus(config: Config, gpus: Gpus, needs: Footprint) -> tuple[Config, Placement]:
    own = [str(number) for number in range(gpus.local_ranks)]
    engines = _engine_devices(config, gpus)
    engines_on = Counter(gpu for devices in engines for gpu in devices if gpu != "cpu")
    colocated = [devices for devices in engines if set(devices) & set(own)]
    sharers, split = max(engines_on[gpu] for gpu in own), min(map(len, colocated), default=1)
    planner = Planner(config, gpus, needs, sharers, split)
    budgets = planner.budgets()

    places, parts = [], [f"trainer on GPU {','.join(own)} with {budgets.trainer / GB:.1f} GB"]
    for devices in engines:
        if devices in colocated:
            share = budgets.engine / gpus.total
            place = EnginePlace(",".join(devices), share, int(budgets.cache), budgets.takes_turns)
        else:
            place = EnginePlace(",".join(devices), _even_share(max(engines_on[gpu] for gpu in devices)))
        places.append(place)
        where = "the CPU" if devices == ["cpu"] else f"GPU {place.devices}"
        amount = f" with {place.share * gpus.total / GB:.1f} GB" if place.share else ""
        turns = ", by turns" if place.takes_turns else ""
        parts.append(f"{'vLLM' if config.engine.devices else 'embedded engine'} on {where}{amount}{turns}")
    summary = f"{gpus.count} x {gpus.name} of {gpus.total / GB:.0f} GB: {'; '.join(parts)}"
    shares = {int(gpu): budgets.trainer / gpus.total for gpu in own if engines_on[gpu]}
    placement = Placement(_workers(config, len(places)), places, shares, summary)
    tokens, recomputed = planner.passes(budgets.trainer)
    config = replace(config, trainer=replace(config.trainer, activation_checkpointing=recomputed))
    return _with_passes(config, tokens, recomputed), placement


def place_engines(config: Config, gpus: Gpus) -> Placement:
    """With no trainer, the engines have the GPUs to themselves."""
    engines = _engine_devices(config, dataclasses.replace(gpus, local_ranks=0))
    engines_on = Counter(gpu for devices in engines for gpu in devices if gpu != "cpu")
    places = [
        EnginePlace(",".join(each), _even_share(max(engines_on[gpu] for gpu in each))) for each in engines
    ]
    where = "; ".join(place.devices for place in places) or "other servers"
    summary = f"{gpus.count} x {gpus.name}, with engines on {where}"
    return Placement(_workers(config, len(places)), places, summary=summary)


def _workers(config: Config, default: int) -> int:
    return default if config.generator.workers is None else config.generator.workers


def _even_share(engines: int) -> float | None:
    """Of a GPU that only engines use."""
    return 0.85 / engines if engines > 1 else None


def _engine_devices(config: Config, gpus: Gpus) -> list[list[str]]:
    """Embedded engines take the free GPUs that the trainer leaves, and share its own if there are none."""
    if config.engine.devices or config.engine.urls:
        named = [str(devices).split(",") for devices in config.engine.devices]
        if absent := [gpu for gpu in chain(*named) if gpu.isdecimal() and int(gpu) >= gpus.count]:
            raise ConfigError(
                f"engine.devices has GPU {absent[0]}, and {gpus.count} are visible. Count them from 0."
            )
        return named
    free = [gpu for gpu in range(gpus.local_ranks, gpus.count) if gpu not in gpus.taken]
    usable = free or range(gpus.local_ranks)
    return [[str(usable[index % len(usable)])] for index in range(_workers(config, len(usable)))]


def _with_passes(config: Config, tokens: int, recomputed: bool | int) -> Config:
    """Fill in the pass size and recomputation, unless the user has set them."""
    given = config.trainer
    if given.activation_checkpointing is not None:
        recomputed = given.activation_checkpointing
    tokens = given.micro_batch_tokens or tokens
    chosen = replace(given, micro_batch_tokens=tokens, activation_checkpointing=recomputed)
    return replace(config, trainer=chosen)
