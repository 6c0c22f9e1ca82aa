"""What is known of a model without its weights: config, tokenizer and chat format."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jinja2
import transformers
from msgspec.structs import replace
from tokenizers import Tokenizer
from transformers.utils import hub

from buffer.errors import ConfigError
from rollout.chat.template import AS_WRITTEN, PLAIN_TEMPLATE, Chat, ChatFormat
from rollout.errors import EpisodeError
from trainer.config.text import read_text

log = logging.getLogger(__name__)

_NEED_TEMPLATE = "Images need a chat template, so leave generator.chat_template = none out"


@contextmanager
def loading(name: str, setting: str = "model.name") -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # the Hub client, transformers and safetensors each have their own
        if not os.path.isdir(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            reason = "there is no such folder"
        else:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"Cannot load {setting} = {name!r}: {reason}. Give the Hub id or the folder of a causal language "
            "model with its tokenizer."
        ) from None


def model_file(name: str, file: str) -> Path | None:
    """A file of a folder or of a model on the Hub. None if it has no such file, or if the Hub is out of reach."""
    path = hub.cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(path) if path else None


def load_tokenizer(
    name: str,
    template_arguments: dict[str, Any] | None = None,
    response_template: dict[str, Any] | None = None,
    chat_template: str | None = None,
    **images: Any,
) -> tuple[Any, Any, Chat]:
    """The model's config and tokenizer, and the chat format that workers will use.

    The three after `name` are the settings in `generator`. `images` are the `ChatFormat`'s fields for those.
    """
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no tokenizer files")
        if os.path.isdir(name) and not any(f.endswith((".safetensors", ".bin")) for f in os.listdir(name)):
            raise ValueError("it has no weights")
        eos = [tokenizer.eos_token_id]
        with suppress(OSError):
            more = transformers.GenerationConfig.from_pretrained(name).eos_token_id
            eos += more if isinstance(more, list) else [more]
        default, for_tools = _own_templates(name, tokenizer)
        form = ChatFormat(
            default or PLAIN_TEMPLATE,
            dict(tokenizer.special_tokens_map) | (template_arguments or {}),
            sorted({t for t in eos if t is not None}),
            tool_template=for_tools,
            **images,
        )
        core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        if chat_template == "none":
            # A prompt in the model's own chat format is answered in that format, so its stop tokens stay.
            stops = list(Chat(core, form).stop_tokens)
            begins = tokenizer.bos_token if tokenizer.bos_token_id in tokenizer.encode("a")[:1] else ""
            form = ChatFormat(
                AS_WRITTEN, form.variables | {"bos_token": begins}, stops, no_images=_NEED_TEMPLATE
            )
        elif not (chat_template or default):
            log.info(
                "The model has no chat template, so each message is sent as a line of text. To send prompts exactly "
                "as written, set generator.chat_template = none"
            )
        own = getattr(tokenizer, "response_template", None)
        if chat_template in (None, "none"):
            return config, tokenizer, Chat(core, form, response_template, own)
    text = read_text(Path(chat_template).expanduser(), "generator.chat_template")
    try:
        return (
            config,
            tokenizer,
            Chat(core, replace(form, template=text, tool_template=None), response_template, own),
        )
    except (jinja2.TemplateError, EpisodeError) as error:
        raise ConfigError(
            f"generator.chat_template: {chat_template} cannot be used ({error}). Correct it."
        ) from None


def _own_templates(name: str, tokenizer: Any) -> tuple[str | None, str | None]:
    """The model's chat template, and the one for conversations with tools if it has a second."""
    if isinstance(named := tokenizer.chat_template, dict):
        return tokenizer.get_chat_template(), named.get("tool_use")
    if named:
        return named, None
    # Models that take images may keep theirs with the processor's files.
    path = model_file(name, "chat_template.json")
    return json.loads(path.read_bytes())["chat_template"] if path else None, None
