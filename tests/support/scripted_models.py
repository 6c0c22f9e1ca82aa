"""Real, tiny Llamas whose weights are set by hand, so that we know what they will say."""

import math

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END_OF_TEXT, START_OF_TURN, END_OF_TURN = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
WIDTH = 64


def base_chatml(folder):
    """Like Qwen's base models, it has a chat template and does not list the end of a turn as a stop token.

    It answers 8 a little more often than 7, ends its turn, and then writes # for ever.
    """
    after = {"7": {END_OF_TURN: 1}, "8": {END_OF_TURN: 1}, END_OF_TURN: {"#": 1}, "#": {"#": 1}}
    return save_scripted(folder, {"7": 0.49, "8": 0.51}, after, END_OF_TEXT)


def save_scripted(folder, otherwise, after, eos):
    """`after[token]` has the chance of each token that may follow it. Any other token is followed by `otherwise`.

    The layer adds next to nothing, so the head sees the last token's embedding: a 1 in the column of its rule.
    """
    words = [END_OF_TEXT, START_OF_TURN, END_OF_TURN, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(words[:3])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=eos, pad_token=END_OF_TEXT, chat_template=CHATML
    )
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=False,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for layer in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.zero_()
    embedding, head = model.model.embed_tokens.weight.zero_(), model.lm_head.weight.zero_()
    columns = {token: column for column, token in enumerate(after, 1)}
    for index, word in enumerate(words):
        embedding[index, columns.get(word, 0)] = 1
    for column, chances in enumerate([otherwise, *after.values()]):
        for word, chance in chances.items():  # the final norm turns the 1 into the root of the width
            head[words.index(word), column] = (24 + math.log(chance)) / WIDTH**0.5
    # No embedding uses the last column. Through it, an adapter can learn to prefer one first word to the others.
    head[[words.index(word) for word in otherwise], -1] = torch.linspace(1, -1, len(otherwise))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
