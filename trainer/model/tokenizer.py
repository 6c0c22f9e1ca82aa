"""What is known of a model without its weights: config, tokenizer and chat format."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import transformers
from tokenizers import Tokenizer

from buffer.errors import ConfigError
from rollout.chat.template import PLAIN_TEMPLATE, Chat, ChatFormat

log = logging.getLogger(__name__)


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


def load_tokenizer(
    name: str,
    template_arguments: dict[str, Any] | None = None,
    response_template: dict[str, Any] | None = None,
) -> tuple[Any, Any, Chat]:
    """The model's config and tokenizer, and the chat format that workers will use."""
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
        if not tokenizer.chat_template:
            log.info("The model has no chat template, so messages are joined as lines of plain text")
        template = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN_TEMPLATE
        form = ChatFormat(
            template,
            dict(tokenizer.special_tokens_map) | (template_arguments or {}),
            sorted({t for t in eos if t is not None}),
        )
        core = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        return (
            config,
            tokenizer,
            Chat(core, form, response_template, getattr(tokenizer, "response_template", None)),
        )
