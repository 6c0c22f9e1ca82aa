"""Real chat templates, read from the installed `trl`, on a byte tokenizer with each family's special tokens."""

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


def tokenizer_for(family):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = metadata.distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **FAMILIES[family][0]
    )


def chat_for(tokenizer, **arguments):
    form = ChatFormat(
        tokenizer.chat_template, dict(tokenizer.special_tokens_map) | arguments, [tokenizer.eos_token_id]
    )
    return Chat(Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), form)
