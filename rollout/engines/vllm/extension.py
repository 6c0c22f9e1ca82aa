"""Mixed into each of vLLM's model workers. An exception here kills the engine, so none is raised."""

from typing import Any

import msgspec

from rollout.engines.vllm.api import ADAPTER, ADAPTER_ID, Refusal, lora_flags
from rollout.errors import WeightsUnreadable
from rollout.weights.files import check_folder, is_adapter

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


class _NoHeadAdapter:
    def add_lora_logits(self, logits: Any, *_: object, **__: object) -> Any:
        return logits


def _bypass_head_adapter(model: Any) -> None:
    """Switch off vLLM's LoRA on the output head, which our adapters never change.

    vLLM looks that adapter up with one index for each request. Prompt logprobs have a row for each token
    instead, so a probe in a batch with other requests would crash the engine.
    """
    for module in model.modules():
        if type(module).__name__ == "LogitsProcessorWithLoRA":
            if module.lora_b_stacked.any():
                raise ValueError("the adapter changes the output head, which is not supported")
            module.punica_wrapper = _NoHeadAdapter()


class Extension:
    def saltstream_check(self: Any, path: str) -> dict[str, str] | None:
        """Why the folder must not be loaded, if there is a reason. It runs before the pause."""
        try:
            config = check_folder(path)
        except WeightsUnreadable as error:
            return msgspec.structs.asdict(Refusal("unreadable", f"cannot load weights. {error}"))
        lora = self.vllm_config.lora_config
        if is_adapter(path) and (lora is None or lora.max_lora_rank < config["r"]):
            message = f"cannot hold the run's adapter. Start it with {' '.join(lora_flags(config['r']))}."
            return msgspec.structs.asdict(Refusal("wrong_model", message))
        served = self.vllm_config.model_config.hf_config
        for name in _SHAPE:
            ours, theirs = config.get(name), getattr(served, name, None)
            if None not in (ours, theirs) and ours != theirs:
                message = (
                    f"holds a different model: its {name} is {theirs}, and the run's is {ours}. "
                    "Start it on the run's model.name."
                )
                return msgspec.structs.asdict(Refusal("wrong_model", message))
        return None

    def saltstream_load(self: Any, path: str) -> str | None:
        try:
            if is_adapter(path):
                from vllm.lora.request import LoRARequest

                self.add_lora(LoRARequest(ADAPTER, ADAPTER_ID, path, load_inplace=True))
                self.pin_lora(ADAPTER_ID)  # once evicted, it would be looked for at the requests' path
            else:
                self.reload_weights(weights_path=path)
                self.saltstream_refresh_head()
            _bypass_head_adapter(self.model_runner.get_model())
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def saltstream_refresh_head(self: Any) -> None:
        """On a CPU the head computes with a reordered copy of its weights, which a reload skips if they are tied."""
        head = getattr(self.model_runner.get_model(), "lm_head", None)
        tied = getattr(self.vllm_config.model_config.hf_config, "tie_word_embeddings", False)
        if tied and hasattr(head, "quant_method"):
            head.quant_method.process_weights_after_loading(head)  # type: ignore[union-attr]
