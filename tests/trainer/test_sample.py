"""A sample's arrays on their way through packing, to the model's forward pass and to the loss."""

import dataclasses

import numpy as np
import pytest
import torch

from buffer.messages import Span, TokenSequence, array_decoder, encode_arrays
from tests.support import tiny
from tests.trainer.learner.test_learner import gradient, learner_for
from trainer.compute import sharded_model
from trainer.losses import LossInputs
from trainer.prefix_tree.packing import RankBatch, pack_for_ranks
from trainer.sample import Sample

PROMPT = list(range(3, 13))


def take_offsets(body, args, options):
    """Makes a model take `offsets`, [1, tokens, 2, half its width], which it adds to the embeddings."""
    if "offsets" in options:
        embedded = body.embed_tokens(options.pop("input_ids"))
        options["inputs_embeds"] = embedded + options.pop("offsets").flatten(2)
    return args, options


def weighted_by_offsets(inputs):
    return -inputs.logprobs * (1 + inputs.arrays["offsets"][:, 1, 0]) * inputs.arrays["scale"][:, 0, 1]


def samples_with_offsets(width):
    """Four samples of one prompt, which differ in their offsets.

    The second has the first's offsets for the whole prompt, and the third for 6 tokens. The last has none.
    """
    random, samples = np.random.default_rng(0), []
    first = random.normal(0, 0.3, (13, 2, width // 2)).astype(np.float32)
    for reply, alike in ((20, 13), (21, 10), (20, 6), (22, None)):
        tokens, scale = np.array([*PROMPT, reply, 7, 8], np.int32), random.random((3, 2, 2), np.float32)
        sample = Sample.of(
            TokenSequence(tokens, np.zeros(3, np.float32), [Span(10, 13, 0)], {"scale": scale})
        )
        if alike:
            sample.model_inputs["offsets"] = random.normal(0, 0.3, first.shape).astype(np.float32)
            sample.model_inputs["offsets"][:alike] = first[:alike]
        samples.append(sample)
    return samples


@pytest.mark.parametrize("shares_prefixes", [True, False])
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_an_input_of_several_dimensions_reaches_the_forward_pass_and_the_loss(
    model, monkeypatch, shares_prefixes
):
    if not shares_prefixes:
        monkeypatch.setattr(sharded_model, "why_not_packed", lambda *_: "this test says so")
    learner, plain = learner_for(model, loss=f"{__name__}:weighted_by_offsets"), tiny.plain_model(model)
    learner.model.model.register_forward_pre_hook(take_offsets, with_kwargs=True)
    samples, expected = samples_with_offsets(width := plain.config.hidden_size), 0
    for sample in samples:
        tokens = torch.tensor(sample.sequence.tokens).long()
        offsets = torch.tensor(sample.model_inputs.get("offsets", np.zeros((13, 2, width // 2), np.float32)))
        logits = plain(inputs_embeds=(plain.model.embed_tokens(tokens) + offsets.flatten(1))[None]).logits[0]
        logprobs = logits.log_softmax(-1)[[9, 10, 11], tokens[10:]]
        scale = torch.tensor(sample.sequence.arrays["scale"])
        expected -= (logprobs * (1 + offsets[10:, 1, 0]) * scale[:, 0, 1]).sum()
    expected.backward()

    # The batch is encoded and decoded, as it is on its way to another rank.
    (batch,) = pack_for_ranks(samples, learner.limits)
    batch = array_decoder(RankBatch)(encode_arrays(batch))
    nodes = [12 + 2 + 6 + 12] if shares_prefixes else [12] * 4
    assert [len(tree.tokens) for tree in batch.trees] == nodes
    assert learner.backward(batch).loss == pytest.approx(expected.item(), rel=1e-5)
    assert (gradient(learner.model) - gradient(plain)).norm() < 1e-4 * gradient(plain).norm()


def test_a_loss_has_every_field_that_the_manual_has_shown():
    shown = {"logprobs", "sampled_logprobs", "advantages", "sequences", "settings", "tokens", "arrays"}
    assert shown <= {field.name for field in dataclasses.fields(LossInputs)}
