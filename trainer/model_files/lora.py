"""LoRA through PEFT: adding an adapter to a model, and the names that PEFT's files use."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers

from buffer.errors import ConfigError
from rollout.model.models import model_without_weights
from trainer.distributed.tensor_files import read_tensors
from trainer.model_files.tokenizer import loading
from trainer.settings import Config, LoraSettings


def add_adapter(model: Any, settings: LoraSettings, base_name: str) -> None:
    """Freezes everything else. Its config is left in `model.peft_config`."""
    import peft

    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        base_model_name_or_path=base_name,
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=settings.target_modules or "all-linear",
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    try:
        peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        reason = str(error).partition("\n")[0][:300]
        raise ConfigError(f"trainer.lora.target_modules does not fit this model: {reason}") from None
    config.base_model_name_or_path = base_name
    outside_blocks = (model.get_input_embeddings(), model.get_output_embeddings())
    if config.target_parameters or any(isinstance(m, peft.tuners.lora.LoraLayer) for m in outside_blocks):
        raise ConfigError(
            "Engines apply LoRA to plain linear layers only, not to embeddings, the output head or experts. "
            'Set trainer.lora.target_modules, for example to ["q_proj", "v_proj"].'
        )


def refuse_unmatched_targets(model_name: str, targets: list[str]) -> None:
    """PEFT is content if any one target matches a layer."""
    layers = [f".{name}" for name, _ in model_without_weights(_config_of(model_name)).named_modules()]
    if unmatched := [target for target in targets if not any(name.endswith(f".{target}") for name in layers)]:
        raise ConfigError(
            f"trainer.lora.target_modules does not fit this model: no layer is named {', '.join(unmatched)}. Remove "
            "or correct those, or leave the setting out to adapt every linear layer."
        )


def layer_prefixes(model_name: str) -> tuple[str, str] | None:
    """How layers' names begin in the class that we train, and in the original's own class. None if they are alike.

    They differ where we load only the language model of one that also takes images. For Qwen3.5 they are `model.`
    and `model.language_model.`.
    """
    model_config = _config_of(model_name)
    ours = model_without_weights(model_config)
    original_class = getattr(transformers, (model_config.architectures or [""])[0], type(ours))
    if original_class is type(ours) or not model_config.sub_configs:
        return None
    with torch.device("meta"):
        modules = original_class(deepcopy(model_config)).named_modules()
    own = ours.base_model_prefix
    originals = next((name for name, module in modules if type(module) is type(ours.base_model)), own)
    return None if originals == own else (f"{own}.", f"{originals}.")


def _config_of(model_name: str) -> Any:
    return transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)


def adapter_config(model: Any) -> Any:
    """None for a model without an adapter."""
    return getattr(model, "peft_config", {}).get("default")


@contextmanager
def adapter_off(model: Any) -> Iterator[None]:
    """Scale the adapter to 0. PEFT's own switch would also freeze its weights, which FSDP does not expect."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1)


def saved_name(parameter: str) -> str:
    return "base_model.model." + parameter.replace(".default.", ".")


def with_adapter(model: Any, config: Config, folder: Path | None = None) -> Any:
    """Add the run's adapter. Its weights are those in `folder`, or else those that the run starts from."""
    name, settings = config.model.name, config.trainer.lora
    # A new adapter adds 0 to every layer.
    add_adapter(model, settings, name)
    if source := folder or settings.start_from:
        with loading(str(source), "the adapter"):
            _load_adapter(model, name, Path(source))
    return model


@torch.no_grad()
def _load_adapter(model: Any, base: str, folder: Path) -> None:
    adapter = {saved_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
    saved = dict(read_tensors(folder, "adapter_model"))
    if prefixes := layer_prefixes(base):
        ours, originals = map(saved_name, prefixes)
        saved = {name.replace(originals, ours, 1): tensor for name, tensor in saved.items()}
    if odd := adapter.keys() ^ saved.keys() or {n for n in saved if saved[n].shape != adapter[n].shape}:
        raise ConfigError(
            f"The adapter in {folder} is incomplete or not plain LoRA: {min(odd)} does not fit. Merge it into its "
            "model with PEFT, and give that."
        )
    for name, tensor in saved.items():
        adapter[name].copy_(tensor)
