"""The files of a model's image processor, with `generator.image_kwargs` written into them."""

import json
from importlib.util import find_spec
from typing import Any

import transformers
from transformers import utils

from buffer.errors import ConfigError
from rollout.chat.template import Chat
from rollout.model.processor import trial_image
from trainer.model_files.tokenizer import load_tokenizer, loading, model_file
from trainer.settings import Config

_OTHER_FILES = (utils.CONFIG_NAME, "tokenizer_config.json")


def load_chat(config: Config) -> tuple[Any, Any, Chat]:
    """As `load_tokenizer`. The chat has a processor if `generator.image_kwargs` is set, and the run can take images."""
    name, generator = config.model.name, config.generator
    images: dict[str, Any] = {}
    if refusal := _why_no_images(config):
        images["no_images"] = refusal
    elif generator.image_kwargs is not None:
        images["processor"] = _processor_files(name, generator.image_kwargs)
    settings = generator.chat_template_kwargs, generator.response_template, generator.chat_template
    return load_tokenizer(name, *settings, **images)


def check_processor(chat: Chat, image_kwargs: dict[str, Any]) -> None:
    """Transformers would ignore an argument that it does not know."""
    if chat.processor is None:
        raise ConfigError(f"generator.image_kwargs is set, and the run cannot take images. {chat.no_images}.")
    try:
        options = chat.processor.options
        chat.processor.tokens(trial_image())
    except Exception as error:  # a processor can fail in any way
        reason = " ".join(str(error).split())[:300]
        raise ConfigError(
            f"The model's processor fails with generator.image_kwargs = {image_kwargs}: {reason}"
        ) from None
    if unknown := sorted(image_kwargs.keys() - options):
        raise ConfigError(
            f"generator.image_kwargs has {unknown[0]!r}. The processor takes: {', '.join(sorted(options))}."
        )


def _why_no_images(config: Config) -> str:
    name = config.model.name
    with loading(name):
        model_config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(model_config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return f"{name} reads only text. Choose a vision-language model"
    if not (model_file(name, utils.IMAGE_PROCESSOR_NAME) or model_file(name, utils.PROCESSOR_NAME)):
        return f"{name} has no {utils.IMAGE_PROCESSOR_NAME}. Save its processor beside it"
    if config.teacher.is_set:
        return "A teacher scores only text. Leave it out"
    return "" if find_spec("PIL") else "Images need Pillow. Run: pip install pillow"


def processor_configs(name: str, image_kwargs: dict[str, Any]) -> dict[str, str]:
    """The texts of the processor's own files, by name. Newer models have the image processor's inside the other."""
    paths = {file: model_file(name, file) for file in (utils.IMAGE_PROCESSOR_NAME, utils.PROCESSOR_NAME)}
    configs = {file: json.loads(path.read_bytes()) for file, path in paths.items() if path}
    holders = (
        configs.get(utils.IMAGE_PROCESSOR_NAME),
        configs.get(utils.PROCESSOR_NAME, {}).get("image_processor"),
    )
    for holder in filter(None, holders):
        for older in ("min_pixels", "max_pixels") if "size" in image_kwargs else ():
            holder.pop(older, None)  # in Qwen's configs these would win over `size`
        holder |= image_kwargs
    return {file: json.dumps(config, indent=2) + "\n" for file, config in configs.items()}


def _processor_files(name: str, image_kwargs: dict[str, Any]) -> dict[str, str]:
    """All that a `Processor` needs, but for the tokenizer's vocabulary."""
    others = {file: path.read_text("utf-8") for file in _OTHER_FILES if (path := model_file(name, file))}
    try:
        return others | processor_configs(name, image_kwargs)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"generator.image_kwargs, or the processor's config in {name}, is no JSON: {error}"
        ) from None
