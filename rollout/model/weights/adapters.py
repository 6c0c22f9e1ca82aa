"""Which of PEFT's adapters we can use: plain LoRA, which adds `lora_alpha / r` times B A to linear layers."""

from typing import Any

# Whatever their values, these options leave an adapter plain.
_ANY_VALUE = {
    "auto_mapping",
    "base_model_name_or_path",
    "fan_in_fan_out",
    "inference_mode",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "r",
    "target_modules",
    "task_type",
}
# Other ways to initialise an adapter, such as PiSSA, also change the model under it.
_SOME_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, False, "gaussian"],
}
_OFF: list[Any] = [None, False, [], {}]


def check_plain_lora(config: dict[str, Any]) -> None:
    """Raises ValueError unless every other option is off, so an option that PEFT adds later is refused too."""
    for option, value in config.items():
        if option not in _ANY_VALUE and not any(
            value == allowed and type(value) is type(allowed) for allowed in _SOME_VALUES.get(option, _OFF)
        ):
            raise ValueError(f"it is not plain LoRA, since it has {option} = {value!r:.80}")
