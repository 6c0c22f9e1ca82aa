"""Divides the memory of a GPU that the trainer uses, and fits its passes into its part. All sizes are in bytes.

Each side is first given what the longest episode needs. Only what is left goes to a larger KV cache, to longer
passes, and to storing activations instead of computing them again.
"""

import argparse
from dataclasses import dataclass

from buffer.errors import ConfigError
from rollout.engines.embedded.kv_store import USABLE
from rollout.model.devices import GB
from trainer.compute.footprint import Footprint
from trainer.launch.gpus import Gpus
from trainer.learner.learner import MORE_MEMORY
from trainer.prefix_tree.packing import largest_tree
from trainer.settings import Config

PROCESS_BYTES = int(0.7 * GB)  # what CUDA takes for each process, outside its budget
LIBRARY_BYTES = GB // 4  # what cuBLAS and the like take inside it, before an engine sizes its cache
SMALLEST_CACHE = GB // 4  # vLLM also keeps the states of recurrent layers there
BLOCK_MARGIN = 256  # in tokens. vLLM rounds an episode up to whole blocks, and keeps one block for itself
SHORTEST_PASS = 2048  # in tokens. A shorter pass leaves the GPU idle
LONGEST_PASS = 32768  # a longer one gains nothing


@dataclass(frozen=True)
class Budgets:
    """With `takes_turns`, each is a limit during that side's turn, so they may add up to more than the GPU has."""

    trainer: float
    engine: float = 0  # for each engine on the GPU
    cache: float = 0  # the part of that which is for KV
    takes_turns: bool = False


class Planner:
    """For a GPU of the trainer's that `sharers` engines use too. Each has its weights split over `split` GPUs."""

    def __init__(self, config: Config, gpus: Gpus, needs: Footprint, sharers: int, split: int = 1) -> None:
        self._config, self._gpus, self._needs, self._sharers = config, gpus, needs, sharers
        settings, generator = config.trainer, config.generator
        context, vllm = generator.max_context_tokens or 0, bool(config.engine.devices)

        self._longest_pass = largest_tree(context)
        self._useful_pass = max(settings.micro_batch_tokens or SHORTEST_PASS, self._longest_pass)
        given = settings.activation_checkpointing
        self._given_layers = needs.layers if given is True else given and min(given, needs.layers)
        self._most_layers = needs.layers if self._given_layers is None else self._given_layers  # to recompute

        # vLLM reloads a layer at a time, in memory outside its budget. Asleep, it keeps its CUDA graphs.
        self._available = gpus.free - sharers * (PROCESS_BYTES + (needs.largest_layer if vllm else 0))
        self._engine_asleep = PROCESS_BYTES + LIBRARY_BYTES + (needs.engine_workspace if vllm else 0)
        self._engine_fixed = needs.engine_weights / split + needs.engine_workspace / USABLE + LIBRARY_BYTES
        admitted = settings.batch_size * (settings.fully_async.max_staleness_steps + 1)
        episodes = min(admitted, generator.max_groups) * generator.n_samples_per_prompt
        self._least_cache = max((context + BLOCK_MARGIN) * needs.kv_token, SMALLEST_CACHE)
        self._full_cache = max(episodes * context * needs.kv_token / split, self._least_cache)
        if config.engine.cache_tokens and not vllm:
            self._least_cache = self._full_cache = max(config.engine.cache_tokens, context) * needs.kv_token

    def budgets(self) -> Budgets:
        """Taking turns costs two copies of the engine's weights a step, so it is chosen only if memory is short."""
        if not self._sharers:
            chosen = Budgets(self._gpus.free)
        elif share := self._given_share():
            engine = share * self._gpus.total
            cache = USABLE * (engine - self._engine_fixed)
            if cache < self._least_cache:
                least = self._sharers * (self._engine_fixed + self._least_cache / USABLE) / self._gpus.total
                raise ConfigError(
                    f"The engine's share of the GPU is {engine / GB:.1f} GB, which cannot hold its weights and an "
                    f"episode. Raise engine.memory_share to {least + 0.005:.2f}, or leave the share unset."
                )
            chosen = Budgets(self._available - self._sharers * engine, engine, cache)
        else:
            chosen, by_turns = self._side_by_side(), self._by_turns()
            roomy = self._trainer_bytes(self._useful_pass, self._given_layers or 0)
            short = chosen.cache < self._full_cache or chosen.trainer < roomy
            synchronous = not self._config.trainer.fully_async.is_async
            if synchronous and short and self._fits(by_turns):
                chosen = by_turns
        if not self._fits(chosen):
            raise ConfigError(self._why_not(chosen))
        return chosen

    def passes(self, budget: float) -> tuple[int, bool | int]:
        """Values for `micro_batch_tokens` and `activation_checkpointing`.

        Recomputing every layer costs a third more time, so it takes the fewest with which a useful pass fits.
        """
        needs, layers = self._needs, self._given_layers
        if layers is None:
            fitting = (n for n in range(needs.layers) if self._trainer_bytes(self._useful_pass, n) <= budget)
            layers = next(fitting, needs.layers)
        tokens = (USABLE * (budget - needs.trainer) - needs.head(layers)) / needs.token(layers)
        recomputed = layers if 0 < layers < needs.layers else bool(layers)
        return max(256, min(int(tokens) // 256 * 256, LONGEST_PASS)), recomputed

    def _side_by_side(self) -> Budgets:
        """The KV cache may have half of what is left over."""
        for_engines = self._available - self._trainer_bytes(self._useful_pass, self._most_layers)
        left_over = USABLE * (for_engines / self._sharers - self._engine_fixed) - self._least_cache
        cache = min(self._least_cache + max(left_over, 0) / 2, self._full_cache)
        engine = self._engine_fixed + cache / USABLE
        return Budgets(self._available - self._sharers * engine, engine, cache)

    def _by_turns(self) -> Budgets:
        """The engines lend their weights' and cache's memory, and the trainer its gradients' and activations'."""
        resting_trainer = self._needs.trainer - self._needs.gradients + LIBRARY_BYTES
        room = (self._available - resting_trainer) / self._sharers
        cache = min(USABLE * (room - self._engine_fixed), self._full_cache)
        trainer = self._gpus.free - self._sharers * self._engine_asleep
        return Budgets(trainer, self._engine_fixed + cache / USABLE, cache, takes_turns=True)

    def _fits(self, budgets: Budgets) -> bool:
        engine_fits = not self._sharers or budgets.cache >= self._least_cache
        return engine_fits and budgets.trainer >= self._trainer_bytes(self._longest_pass, self._most_layers)

    def _trainer_bytes(self, tokens: int, recomputed_layers: int) -> float:
        needs = self._needs
        return (
            needs.trainer + (needs.head(recomputed_layers) + tokens * needs.token(recomputed_layers)) / USABLE
        )

    def _given_share(self) -> float | None:
        """The fraction of the GPU that the user has set for each engine."""
        if self._config.engine.memory_share:
            return self._config.engine.memory_share / self._sharers
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--gpu-memory-utilization", "--gpu_memory_utilization", dest="share", type=float)
        try:
            share: float | None = parser.parse_known_args(self._config.engine.vllm_args)[0].share
        except argparse.ArgumentError as error:
            raise ConfigError(
                f"engine.vllm_args is not valid: {error}. Give a fraction, such as 0.3."
            ) from None
        return share

    def _why_not(self, budgets: Budgets) -> str:
        needs, gpus = self._needs, self._gpus
        episode = self._trainer_bytes(self._longest_pass, self._most_layers) - needs.trainer
        beside = (
            f", beside {(gpus.free - budgets.trainer) / GB:.1f} GB for generation" if self._sharers else ""
        )
        by_turns = self._sharers and not self._given_share() and self._fits(self._by_turns())
        return (
            f"The trainer needs {needs.trainer / GB:.1f} GB for weights and optimizer and {episode / GB:.1f} GB for "
            f"an episode of {self._config.generator.max_context_tokens:,} tokens{beside}, and the {gpus.name} has "
            f"{gpus.free / GB:.1f} GB free. "
            + (
                "Synchronous training (trainer.fully_async.max_staleness_steps=0) would fit. "
                if by_turns
                else ""
            )
            + (
                "Unsetting trainer.activation_checkpointing would save some. "
                if self._most_layers < needs.layers
                else ""
            )
            + "Free some memory, choose other cards in CUDA_VISIBLE_DEVICES, "
            + ("lower generator.max_context_tokens, " if needs.trainer < gpus.free else "")
            + MORE_MEMORY
        )
