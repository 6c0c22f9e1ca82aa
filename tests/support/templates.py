"""Real chat templates, read from the installed `trl`, on a byte tokenizer with each family's special tokens."""

import re
from importlib import metadata

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollout.chat.template import Chat, ChatFormat

QWEN = {"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]}
LLAMA = {
    "bos_token": "<|begin_of_text|>",
    "eos_token": "<|end_of_text|>",
    "extra_special_tokens": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
}
GEMMA = {
    "bos_token": "<bos>",
    "eos_token": "<eos>",
    "extra_special_tokens": ["<start_of_turn>", "<end_of_turn>"],
}
MISTRAL = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "extra_special_tokens": ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]"],
}
FAMILIES = {
    "qwen2_5": (QWEN, "<|im_end|>"),
    "qwen3": (QWEN, "<|im_end|>"),
    "llama3": (LLAMA, "<|eot_id|>"),
    "llama3_1": (LLAMA, "<|eot_id|>"),
    "llama3_2": (LLAMA, "<|eot_id|>"),
    "gemma": (GEMMA, "<end_of_turn>"),
    "gemma3": (GEMMA, "<end_of_turn>"),
    "mistral": (MISTRAL, "</s>"),
    "mistral_v3": (MISTRAL, "</s>"),
    "mistral_medium_3_5": (MISTRAL, "</s>"),
}


FOLDER = metadata.distribution("trl").locate_file("trl/chat_templates")
ORIGINALS = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))

# By the start of a template's name: the tokens with which the real models end an answer, and a call.
ENDS = {
    "deepseek": ("<\uff5cend\u2581of\u2581sentence\uff5c>",) * 2,
    "diffusion_gemma": ("<turn|>", "<|tool_response>"),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "inkling": ("<|content_model_end_sampling|>",) * 2,
    "laguna": ("</assistant>",) * 2,
    "llama": ("<|eot_id|>",) * 2,
    "mistral": ("</s>",) * 2,
    "muse": ("<|eot|>",) * 2,
    "olmo": ("<|endoftext|>",) * 2,
}
_SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|tool_response|assistant)>"
)


def ends_of(name):
    return next((ends for start, ends in ENDS.items() if name.startswith(start)), ("<|im_end|>",) * 2)


def tokenizer_for(family):
    """For a template outside FAMILIES, whatever looks like a special token in its text is one."""
    template = (FOLDER / f"{family}.jinja").read_text()
    found = sorted(set(_SPECIAL.findall(template)))
    guessed = {"bos_token": "<s>", "eos_token": ends_of(family)[0], "extra_special_tokens": found}
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **FAMILIES.get(family, [guessed])[0]
    )


def chat_for(tokenizer, **arguments):
    form = ChatFormat(
        tokenizer.chat_template, dict(tokenizer.special_tokens_map) | arguments, [tokenizer.eos_token_id]
    )
    return Chat(Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), form)
