"""LoRA through PEFT: adding an adapter to a model, and the names that PEFT's files use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from buffer.errors import ConfigError
from trainer.settings import LoraSettings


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
