import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from buffer.messages import Group, Span, TokenSequence, Trajectory
from rollout.model.models import load_model
from tests.support import tiny
from trainer.algorithms.steps import Annotator
from trainer.learner.learner import Learner
from trainer.prefix_tree import head, tiled_attention
from trainer.prefix_tree.packing import pack_for_ranks
from trainer.settings import Config, TrainerSettings


def make_group(sequences, rewards):
    trajectories = [Trajectory(sequences=[s], reward=r) for s, r in zip(sequences, rewards, strict=True)]
    return Group(
        ticket=0,
        prompt_id="0",
        epoch=0,
        lineage="a",
        start_version=0,
        salt=None,
        worker="w",
        trajectories=trajectories,
    )


def random_groups(seed, groups=3, samples=4, longest=30):
    """Each sequence branches off an earlier one anywhere, and may repeat it or end inside it."""
    rng, made, result = np.random.default_rng(seed), [np.empty(0, np.int32)], []
    for _ in range(groups):
        sequences = []
        for _ in range(samples):
            stem = made[rng.integers(len(made))]
            tail = rng.integers(3, 9, rng.integers(longest))
            made.append(
                np.concatenate([stem[: rng.integers(len(stem) + 3)], tail, [4, 5, 6, 7]], dtype=np.int32)
            )
            cuts = np.sort(rng.choice(np.arange(1, len(made[-1]) + 1), 4, replace=False)).tolist()
            spans = [Span(cuts[0], cuts[1], 0), Span(cuts[2], cuts[3], 0)]
            sampled = rng.normal(-6.3, 0.5, cuts[1] - cuts[0] + cuts[3] - cuts[2]).astype(np.float32)
            sequences.append(TokenSequence(made[-1], sampled, spans))
        result.append(make_group(sequences, [0.0, 1.0, *(rng.integers(0, 3, samples - 2) / 2).tolist()]))
    return [*result, make_group(sequences, [0.1] * samples)]


def learner_for(path, temperature=1.0, **changes):
    model = load_model(path, "float32", packed=True)
    return Learner(model, TrainerSettings(**changes), temperature)


def samples_of(groups, **changes):
    return Annotator(Config(trainer=TrainerSettings(**changes))).from_rewards(groups)


def pack(learner, groups):
    """The batch for a learner that runs alone."""
    samples = Annotator(Config(trainer=learner._settings)).from_rewards(groups)
    return pack_for_ranks(samples, learner.limits)[0]


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_same_as_plain(path, groups, temperature=1.0, **changes):
    """The reference takes every sample, whole and alone, through the unmodified model."""
    learner, model, losses = learner_for(path, temperature, **changes), tiny.plain_model(path), []
    log_ratios = {}
    for group in groups:
        rewards = torch.tensor([t.reward for t in group.trajectories], dtype=torch.float64)
        for sequence, advantage in zip(
            group.sequences, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True
        ):
            logprobs = tiny.plain_logprobs(model, sequence.tokens, temperature)[sequence.sampled() - 1]
            log_ratios[id(sequence)] = logprobs.detach().numpy() - sequence.logprobs
            ratio = (logprobs - torch.tensor(sequence.logprobs)).exp()
            objective = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            losses.append(-(objective.clamp(min=3 * advantage) if advantage < 0 else objective))
    loss = torch.cat(losses).mean()
    loss.backward()
    seen = learner.backward(pack(learner, groups))
    assert seen.loss == pytest.approx(loss.item(), abs=1e-5)
    assert (gradient(learner.model) - gradient(model)).norm() < 1e-4 * gradient(model).norm()
    expected = [log_ratios[id(sample.sequence)] for tree in seen.trees for sample in tree.samples]
    assert np.concatenate(seen.log_ratios) == pytest.approx(np.concatenate(expected), abs=1e-4)
    return learner


@pytest.fixture(scope="module")
def architectures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    return {name: tiny.save_quirky(folder / name, name) for name in ("llama", "qwen3", "mistral", "gpt_oss")}


@pytest.mark.parametrize("name", ["llama", "qwen3", "mistral", "gpt_oss"])
@settings(max_examples=20)
@given(
    seed=st.integers(0, 10**6),
    budget=st.sampled_from([1, 60, 4096]),
    tile=st.sampled_from([3, 96]),
    chain=st.sampled_from([2, 128]),
    logit_rows=st.sampled_from([5, 4096]),
)
def test_random_trees_give_the_plain_gradient(architectures, name, seed, budget, tile, chain, logit_rows):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiled_attention, "TILE", tile)
        patch.setattr(tiled_attention, "SHORTEST_CHAIN", chain)
        patch.setattr(head, "FEW_LOGITS", logit_rows * tiny.VOCABULARY)
        assert_same_as_plain(architectures[name], random_groups(seed), micro_batch_tokens=budget)


def test_a_shared_prompt_is_packed_once_and_zero_advantages_not_at_all(model):
    def sequence(*reply):
        return TokenSequence(
            np.array([*range(3, 103), *reply], np.int32), np.zeros(3, np.float32), [Span(100, 103, 0)]
        )

    group = make_group([sequence(n, n, n) for n in (5, 6, 7)], [0.0, 0.5, 1.0])
    for budget in (4096, 103, 50):
        packed = pack(learner_for(model, micro_batch_tokens=budget), [group])
        assert [len(tree.tokens) for tree in packed.trees] == [104]
        assert {sample.loss_weight for sample in packed.trees[0].samples} == {1 / 9}


def test_micro_batches_keep_to_the_budget(model):
    trees = pack(learner_for(model, micro_batch_tokens=100), random_groups(1, groups=8, longest=20)).trees
    assert len(trees) > 2 and max(len(tree.tokens) for tree in trees) <= 100


def weights(learner):
    return torch.cat([p.detach().flatten() for p in learner.model.parameters()])


def test_the_gradient_is_clipped(model):
    learner = learner_for(model, max_grad_norm=0.01)
    learner.backward(pack(learner, random_groups(0)))
    assert learner.update(1) > 0.01
    moment = torch.cat([state["exp_avg"].flatten() for state in learner.optimizer.state.values()])
    assert moment.norm() == pytest.approx(0.1 * 0.01, rel=1e-3)


def test_a_gradient_that_is_not_finite_is_never_applied(model):
    learner = learner_for(model, lr=0.1)
    before = weights(learner)
    learner.backward(pack(learner, random_groups(0)))
    next(learner.model.parameters()).grad[0, 0] = math.inf
    assert not math.isfinite(learner.update(1))
    assert torch.equal(weights(learner), before) and not learner.optimizer.state
    assert all(p.grad is None for p in learner.model.parameters())


def test_dropout_is_off(tmp_path):
    learner = learner_for(tiny.save_model(tmp_path, "gpt2", resid_pdrop=0.5))
    packed = pack(learner, random_groups(0))
    assert learner.backward(packed).loss == learner.backward(packed).loss
