"""Tiny real vision-language models, small pictures for them, and Hugging Face's own pass to judge against."""

import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests.support import tiny
from trainer.config.parse import build
from trainer.model_files.processor import load_chat

# SmolVLM's shape; M-RoPE with features for later layers; M-RoPE with recurrent layers and a class for text alone.
FAMILIES = ("idefics3", "qwen3_vl", "qwen3_5")
_SMOL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_SMOL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role + '\\n' }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|close|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|open|>assistant{{ '\\n' }}{% endif %}"
)
_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name + '\\n' }}{% endfor %}"
_TEXT = tiny.SHAPE | {"vocab_size": 400}


def save_model(folder, family="idefics3"):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str()),
        pad_token="<|pad|>",
        eos_token="<|close|>",
    )
    tokenizer.add_tokens(special := _SMOL if family == "idefics3" else _QWEN, special_tokens=True)
    ids = tokenizer.convert_tokens_to_ids(special)
    vision = {"hidden_size": 32, "intermediate_size": 64, "patch_size": 4, "initializer_range": 0.12}
    if family == "idefics3":
        image, text = "<image>", _TEXT | {"model_type": "llama"}
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
        outer = {"image_token_id": ids[0], "scale_factor": 2, "pad_token_id": 0}
        processor = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
        processor |= {"max_image_size": {"longest_edge": 16}}
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "processor_config.json").write_text('{"image_seq_len": 4}')
    else:
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        rope = {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": [6, 5, 5],
            "mrope_interleaved": True,
        }
        text = _TEXT | {"rope_parameters": rope | {"partial_rotary_factor": 1.0}}
        text |= (
            tiny.HYBRIDS["qwen3_5_text"] | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
            if family == "qwen3_5"
            else {}
        )
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
        vision |= {"deepstack_visual_indexes": [0, 1]} if family == "qwen3_vl" else {}
        names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
        outer = dict(zip(names, ids, strict=True))
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
        processor |= {"size": {"shortest_edge": 64, "longest_edge": 1024}}
    tokenizer.chat_template = _TOOLS + _TEMPLATE.replace("IMAGE", image)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=vision, tie_word_embeddings=False, **outer
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return str(folder)


def picture(seed, width=24, height=16):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chat_of(model, **image_kwargs):
    return load_chat(
        build({"model.name": model, "env.name": "none", "generator.image_kwargs": image_kwargs})
    )[2]


def plain_model(path):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    )


def plain_logprobs(model, chat, tokens, files):
    """The logprob of every token after the first. The model is given pixels, and finds its own positions."""
    ids = torch.tensor(list(map(int, tokens)))[None]
    inputs = chat.processor.inputs(files) if files else {}
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = (ids == model.config.image_token_id).int()
    logits = model(**inputs | {"input_ids": ids}).logits
    return logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
