"""Models, tokenizers and optimizer state, to and from disk."""

import logging
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from buffer.errors import ConfigError
from rollout.chat import PLAIN_TEMPLATE, Chat, ChatFormat
from rollout.cpu_linear import speed_up_inference, speed_up_training
from rollout.models import best_device, load_model, why_unsupported
from rollout.settings import Dtype
from trainer.learner import Learner
from trainer.settings import Config

log = logging.getLogger(__name__)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the Hub client, transformers and safetensors each have their own
        if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            reason = "there is no such folder"
        else:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"Cannot load model.name = {name!r}: {reason}. Give the Hub id or the folder of a causal language "
            "model with its tokenizer."
        ) from None


def load_description(name: str, template_arguments: dict[str, Any] | None = None) -> tuple[Any, Any, Chat]:
    """The model's config and tokenizer, and the chat format that workers will use."""
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
        eos = [tokenizer.eos_token_id]
        with suppress(OSError):
            more = transformers.GenerationConfig.from_pretrained(name).eos_token_id
            eos += more if isinstance(more, list) else [more]
        if not tokenizer.chat_template:
            log.info("The model has no chat template, so messages are joined as lines of plain text")
        template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        form = ChatFormat(
            template,
            dict(tokenizer.special_tokens_map) | (template_arguments or {}),
            sorted({t for t in eos if t is not None}),
        )
        return config, tokenizer, Chat(Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), form)


def load_learner(config: Config, model_config: Any, checkpoint: Path | None) -> Learner:
    torch.manual_seed(config.run.seed)
    random.seed(config.run.seed)
    if reason := why_unsupported(model_config):
        log.info(f"Training one sequence at a time, without sharing prefixes, because {reason}")
    with _loading(config.model.name):
        model = load_model(
            str(checkpoint / "model") if checkpoint else config.model.name, "float32", flat=not reason
        )
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads such a config, and then refuses to save the model
        model.generation_config = transformers.GenerationConfig(
            eos_token_id=model.generation_config.eos_token_id
        )
    speed_up_training(model.to(best_device()))
    reference = None
    if config.trainer.kl_coef:
        with _loading(config.model.name):
            reference = load_model(config.model.name, "float32", flat=not reason).to(best_device())
        speed_up_inference(reference)
    learner = Learner(model, config.trainer, config.generator.temperature, reference)
    if checkpoint:
        _load_state(learner, checkpoint)
    return learner


def save_weights(model: Any, folder: Path, dtype: Dtype = "float32") -> None:
    """A folder for `from_pretrained` and for vLLM."""
    converted: dict[int, torch.Tensor] = {}  # by address, so that tied weights stay one tensor
    state = {}
    for name, tensor in model.state_dict().items():
        if tensor.data_ptr() not in converted:
            wanted = getattr(torch, dtype) if tensor.is_floating_point() else tensor.dtype
            converted[tensor.data_ptr()] = tensor.to("cpu", wanted)
        state[name] = converted[tensor.data_ptr()]
    model.save_pretrained(folder, state_dict=state)


def save_state(learner: Learner, folder: Path) -> None:
    """Float32 masters, optimizer and random state. The schedule is a function of the step."""
    save_weights(learner.model, folder / "model")
    tensors = {"random/cpu": torch.get_rng_state()}
    if torch.cuda.is_available():
        tensors["random/cuda"] = torch.cuda.get_rng_state()
    for name, parameter in learner.model.named_parameters():
        for kind, tensor in learner.optimizer.state.get(parameter, {}).items():
            tensors[f"{kind}/{name}"] = tensor.contiguous()
    save_file(tensors, folder / "optimizer.safetensors")
    (folder / "random.json").write_bytes(msgspec.json.encode(random.getstate()))


def _load_state(learner: Learner, folder: Path) -> None:
    tensors = load_file(folder / "optimizer.safetensors")
    torch.set_rng_state(tensors.pop("random/cpu").clone())
    if (cuda := tensors.pop("random/cuda", None)) is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(cuda)
    random.setstate(
        msgspec.json.decode((folder / "random.json").read_bytes(), type=tuple[int, tuple[int, ...], Any])
    )
    parameters = dict(learner.model.named_parameters())
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        learner.optimizer.state[parameters[name]][kind] = tensor.to(parameters[name].device, copy=True)
