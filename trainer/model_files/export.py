"""Completes a folder of trained weights, so that other tools run the model as our evaluation did."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from transformers import utils
from transformers.utils import hub

from buffer.errors import ConfigError
from rollout.model.weights.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter
from trainer.config.text import read_text
from trainer.distributed.tensor_files import save_tensors
from trainer.model_files import lora
from trainer.model_files.processor import processor_configs
from trainer.model_files.tokenizer import model_file
from trainer.settings import Config

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tekken.json",
    "chat_template.json",
    hub.CHAT_TEMPLATE_FILE,
)


class Export:
    """Reads what it needs from the original model at the start, so that the original may be moved during the run."""

    def __init__(self, config: Config, tokenizer: Any, stop_tokens: tuple[int, ...]) -> None:
        name = config.model.name
        self._files = _tokenizer_files(name, tokenizer)
        if config.generator.chat_template not in (None, "none"):
            own = {"chat_template.json", hub.CHAT_TEMPLATE_DIR}
            self._files = {path: data for path, data in self._files.items() if path.parts[0] not in own}
            template = read_text(Path(config.generator.chat_template).expanduser(), "generator.chat_template")
            self._files[Path(hub.CHAT_TEMPLATE_FILE)] = template.encode()
        # Other tools must prepare an image as we did.
        for file, text in processor_configs(name, config.generator.image_kwargs or {}).items():
            self._files[Path(file)] = text.encode()
        generation = _generation_config(config, tokenizer, stop_tokens)
        self._files[Path(utils.GENERATION_CONFIG_NAME)] = json.dumps(generation, indent=2).encode() + b"\n"
        self._prefixes = lora.layer_prefixes(name) if config.trainer.lora.rank else None

    def complete(self, folder: Path) -> None:
        for name, data in self._files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(data)
        if self._prefixes and is_adapter(folder):
            name_for_both_classes(folder, *self._prefixes)


def _tokenizer_files(name: str, tokenizer: Any) -> dict[Path, bytes]:
    """They are copied, since what `save_pretrained` writes does not load in older versions of transformers.

    Each is asked for by name. The Hub's cache has a folder for every revision, and no one folder need hold them all.
    """
    vocabulary = {"tokenizer.json", *tokenizer.vocab_files_names.values()}
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    wanted = {*_TOKENIZER_FILES, *vocabulary, *(f"{hub.CHAT_TEMPLATE_DIR}/{use}.jinja" for use in named)}
    found = {file: path for file in wanted if (path := model_file(name, file))}
    # Some models have further files beside those, such as tokenizer.model.v3.
    for folder in {path.parent for path in found.values()}:
        found = {path.name: path for path in folder.glob("tokenizer*") if path.is_file()} | found
    if not found.keys() & {*vocabulary, "tekken.json"}:
        raise ConfigError(
            f"Cannot get the tokenizer's files of {name}, which the trained model needs. Check the connection to the "
            "Hub, or download the model and give its folder in model.name."
        )
    return {Path(file): path.read_bytes() for file, path in found.items()}


def _generation_config(config: Config, tokenizer: Any, stop_tokens: tuple[int, ...]) -> dict[str, Any]:
    """Our own sampling settings. The original's may lack a stop token, or ask for a penalty that we never applied."""
    generator = config.generator
    temperature = generator.temperature if config.eval.temperature is None else config.eval.temperature
    sampling = {"temperature": temperature, "top_p": generator.top_p, "top_k": generator.most_kept}
    tokens = {"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
    return (
        {name: token for name, token in tokens.items() if token is not None}
        | {"eos_token_id": list(stop_tokens) or None, "do_sample": temperature > 0}
        | (sampling if temperature else {})
    )


def name_for_both_classes(folder: Path, ours: str, originals: str) -> None:
    """Store each weight under two names, since PEFT and vLLM skip an adapter's weights whose names they do not know.

    For Qwen3.5, `AutoPeftModelForCausalLM` looks for `model.layers.0`. vLLM, and PEFT on the class with the vision
    tower, look for `model.language_model.layers.0`. The target `layers.0` matches both.
    """
    tensors = load_file(folder / ADAPTER_WEIGHTS)
    before, after = lora.saved_name(ours), lora.saved_name(originals)
    tensors |= {name.replace(before, after, 1): tensor.clone() for name, tensor in tensors.items()}
    save_tensors(tensors, folder / ADAPTER_WEIGHTS)
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config["target_modules"] = sorted(target.removeprefix(ours) for target in config["target_modules"])
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
