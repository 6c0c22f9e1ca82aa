"""Prefix trees with images, against the model's own pass over each sample's pixels."""

import numpy as np
import pytest
import torch
import transformers

from buffer.errors import ConfigError
from buffer.messages import Span, TokenSequence
from rollout.model.models import load_model
from rollout.model.tower import Tower
from tests.support import tiny_vision
from tests.support.tiny_vision import FAMILIES, chat_of, file_of, picture
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.learner.learner import Learner
from trainer.prefix_tree.packing import pack_for_ranks
from trainer.sample import Sample
from trainer.settings import TrainerSettings

FILES = {"a": file_of(picture(0)), "b": file_of(picture(1)), "c": file_of(picture(2, 8, 32))}
# Equal texts with different images, two images in one episode, one image twice, and none.
SHOWN = ["a", "a", "b", "ac", "ab", "ca", "aa", ""]


def samples_with_images(chat):
    placeholder, rng, samples = chat.processor.placeholder, np.random.default_rng(0), []
    for number, names in enumerate(SHOWN):
        tokens, images, spans = [], [], []
        for name in names or [None]:
            own, placed = chat.expanded(
                [9, 8, *[placeholder] * bool(name), 7, 6], [name] if name else [], FILES, len(tokens)
            )
            tokens, images = [*tokens, *own, 20 + number % 2, 21, 22], images + placed
            spans.append(Span(len(tokens) - 3, len(tokens), 0))
        sequence = TokenSequence(
            np.array(tokens, np.int32), np.zeros(3 * len(spans), np.float32), spans, images=images
        )
        samples.append(sample := Sample.of(sequence))
        sample.advantages[:] = rng.normal(size=len(tokens))
    return samples


def weighted(inputs):
    return -inputs.logprobs * inputs.advantages


def assert_same_as_plain(path, ranks=ALONE_ON_CPU, **changes):
    chat, plain, expected = chat_of(path), tiny_vision.plain_model(path), {}
    for sample in (samples := samples_with_images(chat)):
        sequence, files = sample.sequence, [FILES[span.name] for span in sample.sequence.images]
        logprobs = tiny_vision.plain_logprobs(plain, chat, sequence.tokens, files)[sequence.sampled() - 1]
        expected[id(sample)] = logprobs.detach().numpy()
        (-logprobs * torch.from_numpy(sample.advantages[sequence.sampled()])).sum().backward()
    assert abs(expected[id(samples[0])] - expected[id(samples[2])]).max() > 1e-2  # so the image matters

    settings = TrainerSettings(loss=f"{__name__}:weighted", **changes)
    learner = Learner(load_model(path, "float32", packed=True), settings, 1.0, ranks=ranks)
    tower, encoded = Tower(path, chat.processor, torch.float32, ranks.device), []
    tower.encode = lambda file, encode=tower.encode: encoded.append(file) or encode(file)
    learner.use_tower(tower)
    seen = learner.backward(pack_for_ranks(samples, learner.limits)[0].with_images(FILES))

    assert sorted(encoded) == sorted(FILES.values())
    wanted = np.concatenate([expected[id(sample)] for tree in seen.trees for sample in tree.samples])
    assert np.concatenate(seen.log_ratios) == pytest.approx(wanted, abs=1e-4)
    ours, theirs = (
        torch.cat(
            [w.grad.flatten().cpu() for part in (m.get_decoder(), m.lm_head) for w in part.parameters()]
        )
        for m in (learner.model, plain)
    )
    assert len(ours) == sum(weight.numel() for weight in learner.model.parameters())  # none is the tower's
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    return seen.trees


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tree_with_images_gives_the_plain_logprobs_and_gradient(vision_model, family):
    [tree] = assert_same_as_plain(vision_model(family))
    # a, b and c begin sequences. Then come c, b and a after an a, and a after the c.
    assert sorted(tree.images().values()) == list("aaabbcc")
    small = assert_same_as_plain(vision_model(family), micro_batch_tokens=1, activation_checkpointing=True)
    assert len(small) > 3


def test_a_model_whose_image_tokens_see_each_other_is_refused(tmp_path):
    text = tiny_vision._TEXT | {"sliding_window": 9}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=5
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)

    class FourTokens:
        def inputs(self, _files):
            ids = torch.full((1, 4), 5)
            return {
                "input_ids": ids,
                "token_type_ids": torch.ones_like(ids),
                "pixel_values": torch.ones(1, 3, 8, 8),
            }

    with pytest.raises(ConfigError, match="needs its own attention_mask"):
        Tower(str(tmp_path), FourTokens(), torch.float32, torch.device("cpu"))
