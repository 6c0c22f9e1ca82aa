"""One rank's part in a sync. vLLM mixes `Extension` into each of its model workers.

The engine does not generate during a call to a model worker, and an exception there would kill it. So the slow
preparation runs on a thread, and errors are returned instead of raised.
"""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import msgspec
import torch

from rollout.engines.vllm.api import RankReply, Refusal, Refused, lora_flags
from rollout.engines.vllm.cpu_seeds import never_rewind
from rollout.engines.vllm.nucleus import take_nucleus_first
from rollout.errors import WeightsUnreadable
from rollout.model.weights.files import check_folder, is_adapter, reading
from rollout.model.weights.layout import Layout
from rollout.model.weights.memory import ReadBack, Write, prepare_writes
from rollout.model.weights.mirror import Fetched
from rollout.model.weights.patches import Named
from rollout.model.weights.samples import sample_in

if TYPE_CHECKING:
    from rollout.engines.vllm.weights import ModelWeights

log = logging.getLogger(__name__)

_SHAPE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "tie_word_embeddings",
)


@dataclass
class PendingLoad:
    """What a rank works out before the pause, so that little is left to do during it."""

    # A whole version has its folder, and the sample to read back.
    whole: str
    sample: list[Named]
    # Patches have their writes, and the read-back with its positions already found.
    writes: list[Write] = field(default_factory=list)
    proof: ReadBack | None = None


class RankSync:
    def __init__(self, worker: Any) -> None:
        take_nucleus_first()
        self._worker = worker
        self._model = worker.model_runner.get_model()
        self._thread = ThreadPoolExecutor(1, "prepare")
        self._prepared: Future[PendingLoad]
        self._layout: Layout
        self._read_back: Callable[[], list[str]]
        if worker.device.type == "cpu" and hasattr(worker.model_runner, "_bookkeeping_sync"):
            never_rewind(worker.model_runner)

    @functools.cached_property
    def weights(self) -> "ModelWeights":
        from rollout.engines.vllm.weights import ModelWeights

        return ModelWeights(self._model, self._worker.vllm_config, self._worker.device)

    def prepare(self, version: Fetched, prove: bool) -> None:
        self._prepared = self._thread.submit(self._prepare, version, prove)

    def is_prepared(self) -> bool:
        return self._prepared.done() and bool(self._prepared.result())

    def load(self) -> None:
        from rollout.engines.vllm.adapter import LoadedAdapter, bypass_head_adapter
        from rollout.engines.vllm.weights import refresh_head

        prepared = self._prepared.result()
        # A large model's patch takes much memory, so it must not outlive this call.
        del self._prepared
        if prepared.whole and is_adapter(prepared.whole):
            self._read_back = LoadedAdapter(self._worker, prepared.whole, prepared.sample).read_back
        elif not (prepared.sample or prepared.proof):
            # Nothing is to be read back, so we need no layout, and vLLM's own reload will do.
            # It would also drop the encoded images, without telling the scheduler that counts on them.
            with patch.object(self._worker.model_runner, "reset_encoder_cache"):
                self._worker.reload_weights(weights_path=prepared.whole)
            refresh_head(self._model)
        else:
            if prepared.whole:
                self._layout = self.weights.load(prepared.whole)
            else:
                self.weights.patch(prepared.writes)
            proof = prepared.proof or ReadBack(prepared.sample, self._layout)
            self._read_back = functools.partial(proof.run, self.weights.read)
        bypass_head_adapter(self._model)

    def read_back(self) -> list[str]:
        return self._read_back()

    def _prepare(self, version: Fetched, prove: bool) -> PendingLoad:
        with reading(version.newest):
            if version.whole:
                self._check(version.whole, prove)
                return PendingLoad(version.whole, sample_in(version.whole) if prove else [])
            writes = prepare_writes(version.patches, self._layout)
            sample = sample_in(version.newest, whole=False)
            return PendingLoad("", [], writes, ReadBack(sample, self._layout, required=()))

    def _check(self, folder: str, prove: bool) -> None:
        config, served = check_folder(folder), self._worker.vllm_config
        if is_adapter(folder):
            if served.lora_config is None or served.lora_config.max_lora_rank < config["r"]:
                flags = " ".join(lora_flags(config["r"]))
                raise Refused("wrong_model", f"cannot hold the run's adapter. Start it with {flags}.")
        elif prove and served.quant_config:
            raise Refused(
                "wrong_model",
                "quantises its weights, so they cannot equal the trainer's. Start it without quantisation, or set "
                "engine.prove_weights=false.",
            )
        text = served.model_config.hf_text_config
        for name in _SHAPE:
            ours = config.get(name, config.get("text_config", {}).get(name))
            theirs = getattr(served.model_config.hf_config if name in config else text, name, None)
            # vLLM clears this setting if a checkpoint also stores the head, and ties the weights later.
            if name == "tie_word_embeddings":
                theirs = theirs or getattr(served.model_config, "word_embeddings_untied_by_checkpoint", False)
            if None not in (ours, theirs) and ours != theirs:
                raise Refused(
                    "wrong_model",
                    f"holds a different model: its {name} is {theirs}, and the run's is {ours}. "
                    "Start it on the run's model.name.",
                )


class Extension:
    saltstream_sync: type[RankSync] = RankSync

    def saltstream(self: Any, step: str, arguments: dict[str, Any]) -> Any:
        """Call one of `RankSync`'s methods, and return a `RankReply` as plain data."""
        try:
            if not isinstance(self.saltstream_sync, RankSync):
                self.saltstream_sync = self.saltstream_sync(self)
            if "version" in arguments:
                arguments = arguments | {"version": msgspec.convert(arguments["version"], Fetched)}
            with torch.no_grad():
                reply = RankReply(getattr(self.saltstream_sync, step)(**arguments))
        except Refused as refused:
            reply = RankReply(refusal=refused.refusal)
        except WeightsUnreadable as error:
            reply = RankReply(refusal=Refusal("unreadable", f"cannot load weights. {error}"))
        except Exception as error:
            log.exception(f"The sync failed at {step}")
            reply = RankReply(refusal=Refusal("failed", f"{type(error).__name__}: {error}"))
        return msgspec.to_builtins(reply)
