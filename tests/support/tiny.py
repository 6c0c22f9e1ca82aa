"""Tiny real models, and the plain forward pass that everything is judged against."""

import functools
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from rollout.tasks.builtin.stock import Stock

SPECIAL = ["<|pad|>", "<|open|>", "<|close|>"]
TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant{{ '\\n' }}{% endif %}"
)
VOCABULARY = 384
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "initializer_range": 0.12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

_EXPERTS = {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2}
_ROUTED = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
_ALTERNATING = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _HYBRID | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 16}

# Architectures whose tokens meet only in attention, with the settings that bring out what is unusual in each.
QUIRKS = {
    "cohere": {"logit_scale": 0.3},
    "deepseek_v3": _ROUTED
    | {"first_k_dense_replace": 1, "num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16}
    | {"head_dim": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16},
    "diffllama": {"num_key_value_heads": 2},  # each layer attends twice
    "gemma": {},
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "gemma3_text": _ALTERNATING,
    "gemma4_text": _ALTERNATING
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    "glm4_moe": _ROUTED | {"first_k_dense_replace": 1},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
    "gpt_oss": _EXPERTS | {"sliding_window": 12, "num_attention_heads": 4, "num_key_value_heads": 2},
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.1},
    "llama": {},
    "mistral": {"sliding_window": 9},
    "mixtral": {"sliding_window": 9},
    "olmo2": {},
    "olmo3": _ALTERNATING,
    "phi3": {"sliding_window": 9},
    "phimoe": _EXPERTS,  # its router is a subclass of Linear
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {},
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 9},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
}

# Architectures with recurrent layers.
HYBRIDS = {
    "falcon_h1": _MAMBA2 | {"mamba_d_ssm": 128, "lm_head_multiplier": 0.5},
    "granitemoehybrid": _HYBRID | _MAMBA2 | _EXPERTS | {"shared_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "olmo_hybrid": _DELTA,
    "qwen3_5_moe_text": _DELTA
    | _EXPERTS
    | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
}

# Shapes in which a mistake in a fused path shows: with one key head, or all experts chosen, many would not.
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
REVEALING = {
    "tied head": ("qwen2", _HEADS),
    "untied head": ("qwen3", _HEADS | {"tie_word_embeddings": False}),
    "2 of 8 experts": ("qwen3_moe", _HEADS | _EXPERTS),
    "one sliding layer": ("qwen2", _HEADS | QUIRKS["qwen2"]),
}


def save_quirky(folder, name):
    return save_model(folder, name, **(QUIRKS | HYBRIDS)[name])


def save_revealing(folder, name):
    model_type, changes = REVEALING[name]
    return save_model(folder, model_type, **changes)


@functools.cache
def tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    text = [f"{m['role']} {m['content']} assistant" for row in Stock.prompts(rows=64) for m in row["prompt"]]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(text, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token=SPECIAL[0], eos_token=SPECIAL[2], chat_template=TEMPLATE
    )


def save_model(folder, model_type="llama", seed=0, **changes):
    """Random weights, large enough that attention matters and stale KV shows."""
    settings = SHAPE | {"tie_word_embeddings": True}
    if model_type in ("qwen3_moe", "mixtral"):
        settings |= {
            "num_local_experts": 2,
            "num_experts": 2,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 32,
        }
    if model_type in ("gpt2", "gpt_neox"):
        del settings["num_key_value_heads"]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **settings | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def save_changed(source, folder, seed, noise=0.1):
    """The same model after an imaginary update."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += noise * weight.abs().mean() * torch.randn(weight.shape, generator=generator)
    shutil.copytree(source, folder)
    model.save_pretrained(folder)
    return str(folder)


def plain_model(path):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    )


def plain_logprobs(model, tokens, temperature=1.0):
    """The logprob of every token after the first."""
    ids = torch.tensor(list(map(int, tokens)))
    return (model(ids[None]).logits[0, :-1] / temperature).log_softmax(-1).gather(1, ids[1:, None])[:, 0]


@torch.no_grad()
def gaps(path, prompt, completion, temperature=1.0):
    """How far each of a completion's logprobs is from the model at `path`."""
    expected = plain_logprobs(plain_model(path), prompt + completion.tokens, temperature)[len(prompt) - 1 :]
    return (expected - torch.tensor(completion.logprobs)).abs()
