"""Each piece of the objective, against values worked out by hand."""

import math

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import Transition, pack_groups, unpack_groups
from rollout.model.models import load_model
from tests.support import tiny
from tests.trainer.learner.test_learner import gradient, learner_for, pack, random_groups, samples_of, weights
from trainer import losses
from trainer.algorithms.reference import kl_to_reference, load_reference
from trainer.config.parse import build
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.learner.learner import Learner
from trainer.learner.schedule import learning_rate
from trainer.settings import TrainerSettings


def apply(loss, ratios, advantages, sequences=None, **settings):
    """Each token's loss, and the slope of their sum. The sampled logprobs are all -5."""
    logprobs = torch.tensor([math.log(ratio) - 5 for ratio in ratios], requires_grad=True)
    indices = torch.tensor(sequences or [0] * len(ratios))
    inputs = losses.LossInputs(
        logprobs,
        torch.full_like(logprobs, -5),
        torch.tensor(advantages).float(),
        indices,
        TrainerSettings(**settings),
        torch.zeros_like(indices),
        {},
    )
    values, clipped = loss(inputs)
    values.sum().backward()
    return (
        pytest.approx(values.tolist(), rel=1e-5),
        pytest.approx(logprobs.grad.tolist(), rel=1e-5),
        clipped.tolist(),
    )


def test_advantages_with_and_without_the_standard_deviation():
    rewards = np.array([0.0, 0.0, 0.0, 1.0])
    assert losses.grpo(rewards) == pytest.approx([-0.5, -0.5, -0.5, 1.5], abs=1e-5)
    assert losses.centred(rewards).tolist() == [-0.25, -0.25, -0.25, 0.75]
    assert not losses.grpo(np.array([0.1] * 7)).any()


def test_ppo_clips_on_the_side_that_the_advantage_pushes_to_and_caps_the_other():
    values, slopes, clipped = apply(losses.ppo, [1.1, 1.5, 0.5, 0.5, 2, 1e60], [2, 2, 2, -2, -2, -2])
    assert (values, slopes) == ([-2.2, -2.4, -1, 1.6, 4, 6], [-2.2, 0, -1, 0, 4, 0])
    assert clipped == [False, True, False, True, False, True]


def test_clipping_may_be_asymmetric():
    assert apply(losses.ppo, [1.25, 1.4, 0.85], [1, 1, -1], clip_low=0.1, clip_high=0.28)[0] == [
        -1.25,
        -1.28,
        0.9,
    ]


def test_cispo_keeps_the_gradient_of_clipped_tokens():
    assert apply(losses.cispo, [1.1, 2, 0.5], [1, 1, -1])[1:] == ([-1.1, -1.2, 0.8], [False, True, True])


def test_dppo_bounds_the_change_in_probability_and_not_the_ratio():
    """Each token was sampled with a probability of 0.0067."""
    _, slopes, clipped = apply(losses.dppo, [10, 40, 40, 0.01], [1, 1, -1, -1])
    assert (slopes, clipped) == ([-10, 0, 40, 0.01], [False, True, False, False])
    assert apply(losses.dppo, [0.5, 0.1, 0.1], [-1, -1, 1], clip_low=0.005)[1] == [0.5, 0, -0.1]


@pytest.mark.parametrize(
    ("given", "clip", "average"),
    [
        ({"loss": "ppo"}, (0.2, 0.2), "token"),
        ({"loss": "gspo"}, (3e-4, 4e-4), "sequence"),
        ({"loss": "cispo"}, (1, 4), "token"),
        ({"loss": "gspo", "clip_low": 0.0, "loss_average": "token"}, (0, 4e-4), "token"),
        ({"loss": "mine.py:loss"}, (0.2, 0.2), "token"),
    ],
)
def test_each_loss_has_the_bounds_and_averaging_that_it_was_published_with(given, clip, average):
    settings = build({"model.name": "m", "trainer": given}).trainer
    assert ((settings.clip_low, settings.clip_high), settings.loss_average) == (clip, average)


def test_an_episode_of_several_sequences_counts_once_in_the_average_by_sequence():
    group = random_groups(0)[0]
    first, second, third, _ = group.trajectories
    joined = replace(first, sequences=first.sequences + third.sequences)
    samples = samples_of([replace(group, trajectories=[joined, second])], loss_average="sequence")
    shares = [sample.loss_weight * len(sample.sequence.logprobs) for sample in samples]
    assert (shares[0] + shares[1], shares[2]) == pytest.approx((0.5, 0.5))
    assert samples[0].loss_weight == samples[1].loss_weight


def test_gspo_clips_the_geometric_mean_of_each_sequence():
    values, slopes, _ = apply(losses.gspo, [2.42, 0.5, 4, 1], [1, 1, 1, 1], [0, 0, 1, 1])
    assert (values, slopes) == ([-1.1, -1.1, -1.2, -1.2], [-1.1, -1.1, 0, 0])


def test_gspo_gives_each_token_its_own_advantage():
    assert apply(losses.gspo, [2.42, 0.5], [1, -2])[:2] == ([-1.1, 2.2], [-1.1, 2.2])


# Four sequences, whose ratios multiply to 1.2, 2.25, 0.36 and 0.6. The bounds are 0.5 and 2.
RATIOS, SEQUENCES = [3, 0.4, 1.5, 1.5, 0.6, 0.6, 0.6], [0, 0, 1, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("name", "token_weights", "outside"),
    [
        ("token_truncate", [2, 0.4, 1.5, 1.5, 0.6, 0.6, 0.6], [0]),
        ("token_mask", [0, 0, 1.5, 1.5, 0.6, 0.6, 0.6], [0, 1]),
        ("sequence_truncate", [1.2, 1.2, 2, 2, 0.36, 0.36, 0.6], [2, 3]),
        ("sequence_mask", [1.2, 1.2, 0, 0, 0, 0, 0.6], [2, 3, 4, 5]),
    ],
)
@pytest.mark.parametrize("advantage", [3, -3])
def test_importance_weights_are_truncated_or_masked(name, token_weights, outside, advantage):
    _, slopes, clipped = apply(losses.LOSSES[name], RATIOS, [advantage] * 7, SEQUENCES)
    assert slopes == [-advantage * weight for weight in token_weights]
    assert np.flatnonzero(clipped).tolist() == outside


def test_importance_weights_follow_their_bounds_and_survive_any_ratio():
    bounds = {"importance_low": 0.3, "importance_high": 4}
    assert apply(losses.LOSSES["token_mask"], [3, 0.4, 5, 0.2], [1] * 4, **bounds)[1] == [-3, -0.4, 0, 0]
    assert apply(losses.LOSSES["sequence_truncate"], [1e60] * 9, [1] * 9, **bounds)[1] == [-4] * 9


def test_the_kl_estimate():
    kl = kl_to_reference(torch.tensor([0.25, 0.5]).log(), torch.tensor([0.5, 0.5]).log())
    assert kl.tolist() == pytest.approx([1 - math.log(2), 0])


def test_the_kl_term_reaches_samples_with_no_advantage(versions):
    flat, model, initial = random_groups(0)[-1:], tiny.plain_model(versions[1]), tiny.plain_model(versions[0])
    terms = []
    for sequence in flat[0].sequences:
        ours, theirs = (
            tiny.plain_logprobs(m, sequence.tokens)[sequence.sampled() - 1] for m in (model, initial)
        )
        terms.append((theirs - ours).exp() - (theirs - ours) - 1)
    (0.5 * torch.cat(terms).mean()).backward()
    policy = load_model(versions[1], "float32", packed=True)
    config = build({"model.name": versions[0], "trainer.kl_coef": 0.5})
    learner = Learner(policy, config.trainer, 1.0, [load_reference(config, ALONE_ON_CPU)])
    assert learner.backward(pack(learner, flat)).terms["kl"] == pytest.approx(
        torch.cat(terms).mean().item(), rel=1e-4
    )
    assert (gradient(policy) - gradient(model)).norm() < 1e-4 * gradient(model).norm()
    learner = Learner(policy, replace(config.trainer, loss_average="constant"), 1.0, learner.objective.terms)
    assert learner.backward(pack(learner, flat)).terms["kl"] == pytest.approx(
        torch.cat(terms).mean().item(), rel=1e-4
    )


@pytest.mark.parametrize("loss", ["gspo", "cispo", "sequence_truncate"])
def test_the_micro_batch_size_changes_no_losss_gradient(model, loss):
    learners = [learner_for(model, loss=loss, micro_batch_tokens=budget) for budget in (1, 4096)]
    for learner in learners:
        learner.backward(pack(learner, random_groups(0)))
    small, large = (gradient(learner.model) for learner in learners)
    assert (small - large).norm() < 1e-4 * large.norm()


def test_a_truncated_episode_sets_the_baseline_and_gets_no_loss():
    group = random_groups(0, groups=1, samples=2)[0]
    first, second = group.trajectories
    group = replace(group, trajectories=[replace(first, cut_turns=1), second])
    (sample,) = samples_of([group], mask_truncated=True, advantage="centred")
    assert set(sample.advantages[sample.sequence.sampled()]) == {0.5}
    assert sample.loss_weight == 1 / len(second.sequences[0].logprobs)


def test_warm_up_scales_the_first_updates(model):
    settings = TrainerSettings(lr=0.4, warmup_steps=4)
    assert [learning_rate(step, settings) for step in (1, 2, 4, 9)] == [0.1, 0.2, 0.4, 0.4]
    learner = learner_for(model, lr=0.4, warmup_steps=4)
    before = weights(learner)
    learner.backward(pack(learner, random_groups(0)))
    learner.update(1)
    assert (weights(learner) - before).abs().max() == pytest.approx(
        0.1, rel=1e-3
    )  # Adam's first step is the rate


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
@pytest.mark.parametrize("warmup", [0, 1, 5])
def test_a_schedule_falls_as_that_of_transformers_does_and_wastes_no_step(schedule, warmup):
    settings = TrainerSettings(lr=0.4, steps=20, warmup_steps=warmup, lr_schedule=schedule)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.4)
    peak = max(warmup, 1)
    (theirs,) = transformers.get_scheduler(schedule, optimizer, peak, 21).lr_lambdas
    rates = [learning_rate(step, settings) for step in range(1, 21)]
    assert rates == pytest.approx([0.4 * theirs(step) for step in range(1, 21)])
    assert min(rates) > 0 and rates[peak - 1] == 0.4


def imitate(inputs):
    return -inputs.logprobs * (1 + inputs.advantages)


def nothing(rewards):
    return 0 * rewards


def test_a_loss_and_an_advantage_may_be_named_by_import_path(model):
    learner = learner_for(model, loss=f"{__name__}:imitate", advantage=f"{__name__}:nothing")
    groups, plain = random_groups(0, groups=1), tiny.plain_model(model)
    logprobs = [
        tiny.plain_logprobs(plain, s.tokens)[s.sampled() - 1] for group in groups for s in group.sequences
    ]
    assert learner.backward(pack(learner, groups)).loss == pytest.approx(
        -torch.cat(logprobs).mean().item(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"loss": "dpo"}, ConfigError, "must be ppo, gspo, cispo"),
        ({"loss": "builtins:id"}, ConfigError, "a loss for each token"),
        ({"advantage": "builtins:len"}, ConfigError, "a finite number for each reward"),
        (
            {"loss": f"{__name__}:nothing"},
            SaltstreamError,
            r"(?s)trainer.loss failed: TypeError.*0 \* rewards",
        ),
    ],
)
def test_a_users_function_that_misbehaves_is_named(model, settings, error, message):
    with pytest.raises(error, match=message):
        learner = learner_for(model, **settings)
        learner.backward(pack(learner, random_groups(0)))


def weighted_by_array(inputs):
    return -inputs.logprobs * inputs.arrays.get("weight", 0) * (inputs.tokens == 5)


def test_a_loss_sees_the_token_ids_and_arrays_that_a_stored_group_carries(model):
    (group,), plain = random_groups(0, groups=1)[:1], tiny.plain_model(model)
    first, *others = group.trajectories
    (sequence,) = first.sequences
    weight, span = np.arange(len(sequence.logprobs), dtype=np.float32), sequence.spans[0]
    details = {
        "transitions": [Transition(0, span.start, span.end, 0.5)],
        "messages": [{"role": "user", "content": "Hi"}],
        "rewards": {"format": 0.25},
        "metrics": {"calls": 2.0},
    }
    first = replace(first, sequences=[replace(sequence, arrays={"weight": weight})], **details)
    (stored,) = unpack_groups(pack_groups([replace(group, trajectories=[first, *others])]))
    assert {name: getattr(stored.trajectories[0], name) for name in details} == details

    at = sequence.sampled()
    expected = (
        -tiny.plain_logprobs(plain, sequence.tokens)[at - 1].detach().numpy()
        * weight
        * (sequence.tokens[at] == 5)
    )
    learner = learner_for(model, loss=f"{__name__}:weighted_by_array")
    batch, tokens = pack(learner, [stored]), sum(len(s.logprobs) for s in stored.sequences)
    assert 0 < learner.backward(batch).loss == pytest.approx(expected.sum() / tokens, rel=1e-4)
