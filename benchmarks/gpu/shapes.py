"""The model and the batches that the GPU benchmarks share. Weights and tokens are random."""

from typing import Any

import numpy as np
import torch
import transformers

from buffer.messages import Span, TokenSequence
from trainer.sample import Sample

SAMPLES = 8

QWEN_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
TINY = QWEN_1_5B | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 512,
}


def random_model(shape: dict[str, Any], device: torch.device, dtype: torch.dtype, attention: str) -> Any:
    torch.manual_seed(0)
    config = transformers.Qwen2Config(**shape, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention
        )
    return model.eval()


def random_tokens(groups: int, prompt: int, reply: int, vocabulary: int) -> np.ndarray:
    """[groups x 8, prompt + reply]. The rows of a group share their prompt."""
    tokens = np.random.default_rng(0).integers(3, vocabulary, (groups, SAMPLES, prompt + reply), np.int32)
    tokens[:, :, :prompt] = tokens[:, :1, :prompt]
    return tokens.reshape(-1, prompt + reply)


def as_samples(tokens: np.ndarray, reply: int, vocabulary: int) -> list[Sample]:
    """Advantages alternate between 1 and -1, and the sampler's logprobs are those of a uniform draw."""
    sampled = np.full(reply, -np.log(vocabulary), np.float32)
    samples = []
    for index, row in enumerate(tokens):
        sequence = TokenSequence(row, sampled, [Span(len(row) - reply, len(row), 0)])
        advantages = np.full(len(row), (-1.0) ** index, np.float32)
        samples.append(Sample(sequence, advantages, loss_weight=1 / (len(tokens) * reply)))
    return samples
