"""Tiny checkpoints that are laid out as published ones are, in sizes that vLLM's CPU kernels take."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from rollout.model.weights.files import WEIGHTS
from tests.support import tiny


def rewrite(folder, change):
    path = Path(folder, WEIGHTS)
    save_file(
        {name: tensor.clone() for name, tensor in change(load_file(path)).items()}, path, {"format": "pt"}
    )
    return str(folder)


def stored_head(folder):
    """Its head is tied, and stored all the same."""
    tiny.save_model(folder, "qwen3")
    return rewrite(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]})


def experts(folder):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return tiny.save_model(
        folder, "qwen3_moe", num_experts=8, num_local_experts=8, tie_word_embeddings=False, **heads
    )


def joined(folder):
    """It stores query, key and value as one tensor, which transformers splits."""
    return tiny.save_model(folder, "hrm_text", num_key_value_heads=2, H_cycles=1, L_cycles=2)


def gemma4(folder):
    """It is loaded with its towers for images and sound. The second one stores infinite bounds."""
    text = {
        "vocab_size": tiny.VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
    }
    tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma4Config(
        text_config=text | tiny.QUIRKS["gemma4_text"],
        vision_config=tower
        | {"intermediate_size": 32, "num_key_value_heads": 1, "position_embedding_size": 16},
        audio_config=tower | {"output_proj_dims": 32},
    )
    torch.manual_seed(0)
    transformers.Gemma4ForConditionalGeneration(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def gpt_oss(folder):
    sizes = {"hidden_size": 128, "head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
    return tiny.save_model(
        folder, "gpt_oss", sliding_window=16, tie_word_embeddings=False, initializer_range=0.05, **sizes
    )


def qwen3_5(folder):
    """It has a vision tower, a head for speculative decoding and an image processor, none of which we train."""
    text = transformers.Qwen3_5TextConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        max_position_embeddings=2048,
        initializer_range=0.05,
        tie_word_embeddings=True,
        eos_token_id=2,
    )
    text.rope_parameters |= {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    vision = transformers.Qwen3_5VisionConfig(
        depth=1,
        hidden_size=32,
        intermediate_size=32,
        num_heads=1,
        out_hidden_size=128,
        num_position_embeddings=4,
    )
    marks = {
        f"{name}_token_id": 380 + n for n, name in enumerate(["image", "video", "vision_start", "vision_end"])
    }
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision, tie_word_embeddings=True, **marks
    )
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text('{"image_processor_type": "Qwen2VLImageProcessor"}')
    return rewrite(folder, lambda tensors: tensors | {"mtp.fc.weight": torch.randn(128, 256)})


def gpt2(folder):
    """Its names lack the base model's prefix, and it stores a mask that transformers no longer has."""
    tiny.save_model(folder, "gpt2")
    mask = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril()}
    return rewrite(
        folder, lambda tensors: {n.removeprefix("transformer."): t for n, t in tensors.items()} | mask
    )


def router_bias(folder):
    """In bfloat16, with a float32 bias that rounding would flatten, and a config in an older transformers' words."""
    tiny.save_quirky(folder, "glm4_moe")
    config = json.loads(Path(folder, "config.json").read_text())
    del config["dtype"]
    config |= {"torch_dtype": "bfloat16", "rope_theta": config.pop("rope_parameters")["rope_theta"]}
    Path(folder, "config.json").write_text(json.dumps(config))
    bias = 7 + torch.arange(8) / 1000
    return rewrite(
        folder,
        lambda tensors: {n: bias if "correction_bias" in n else t.bfloat16() for n, t in tensors.items()},
    )
