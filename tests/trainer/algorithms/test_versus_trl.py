"""Our gradient beside that of TRL's GRPOTrainer, on one fixed batch of stale samples."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from buffer.messages import Span, TokenSequence
from rollout.model.models import load_model
from tests.support import tiny
from tests.trainer.learner.test_learner import gradient, make_group
from trainer.algorithms.steps import Annotator, load_terms
from trainer.config.parse import build
from trainer.distributed.ranks import ALONE_ON_CPU
from trainer.learner.learner import Learner
from trainer.losses import grpo
from trainer.prefix_tree.packing import pack_for_ranks

PROMPT, LONGEST, REWARDS = 5, 12, [[0.0, 1.0, 0.5, 0.0], [1.0, 0.0, 1.0, 1.0], [0.5] * 4]
# TRL's `delta` is our `ratio_cap`.
CASES = {
    "dapo": ({}, {"loss_type": "dapo", "delta": 3}),
    "dapo, clip higher": ({"clip_high": 0.28}, {"loss_type": "dapo", "delta": 3, "epsilon_high": 0.28}),
    "grpo": ({"loss_average": "sequence"}, {"loss_type": "grpo", "delta": 3}),
    "dr_grpo": ({"loss_average": "constant"}, {"loss_type": "dr_grpo", "delta": 3}),
    "kl": ({"kl_coef": 0.3}, {"loss_type": "dapo", "delta": 3, "beta": 0.3, "use_bias_correction_kl": False}),
    "cispo": ({"loss": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5}),
    "gspo": (
        {"loss": "gspo"},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    ),
    **{
        f"{level}_{how}": (
            {"loss": f"{level}_{how}"},
            {
                "loss_type": "dapo",
                "vllm_importance_sampling_mode": f"{level}_{how}",
                "vllm_importance_sampling_clip_min": 0.5 if how == "mask" else None,
                "vllm_importance_sampling_clip_max": 2.0,
            },
        )
        for level in ("token", "sequence")
        for how in ("truncate", "mask")
    },
}


@pytest.fixture(scope="module")
def groups(versions):
    """The sampler's logprobs are the model's plus noise: little in some replies, and enough to be clipped in others."""
    random, model, groups = np.random.default_rng(0), tiny.plain_model(versions[1]), []
    for rewards in REWARDS:
        prompt, sequences = random.integers(3, 99, PROMPT), []
        for noise in (0.05, 1.5, 0.3, 0.8):
            tokens = np.concatenate(
                [prompt, random.integers(3, 99, random.integers(3, LONGEST))], dtype=np.int32
            )
            exact = tiny.plain_logprobs(model, tokens)[PROMPT - 1 :].detach().numpy()
            sampled = (exact + random.normal(0, noise, len(exact))).astype(np.float32)
            sequences.append(TokenSequence(tokens, sampled, [Span(PROMPT, len(tokens), 0)]))
        groups.append(make_group(sequences, rewards))
    return groups


def trl_gradient(versions, groups, folder, options):
    config = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        disable_dropout=True,
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=LONGEST,
        report_to=[],
        **options,
    )
    trainer = GRPOTrainer(
        versions[1], lambda **_: [], config, train_dataset=Dataset.from_list([{"prompt": "?"}])
    )
    sequences, reference = [s for group in groups for s in group.sequences], tiny.plain_model(versions[0])

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True)

    mask, sampled = (
        padded(np.ones(len(s.logprobs), np.int64) for s in sequences),
        padded(s.logprobs for s in sequences),
    )
    inputs = {
        "prompt_ids": padded(s.tokens[:PROMPT] for s in sequences).long(),
        "prompt_mask": torch.ones(len(sequences), PROMPT).long(),
        "completion_ids": padded(s.tokens[PROMPT:] for s in sequences).long(),
        "completion_mask": mask,
        "advantages": torch.tensor(np.concatenate([grpo(np.array(own)) for own in REWARDS])).float(),
        "ref_per_token_logps": padded(
            tiny.plain_logprobs(reference, s.tokens)[PROMPT - 1 :].detach() for s in sequences
        ),
        "num_items_in_batch": mask.sum(),
    }
    # TRL has its importance weights only for samples from vLLM. It reads the flag when it computes the loss.
    trainer.use_vllm = "vllm_importance_sampling_mode" in options
    inputs["sampling_per_token_logps" if trainer.use_vllm else "old_per_token_logps"] = sampled
    trainer.current_gradient_accumulation_steps = 1
    trainer.compute_loss(trainer.model.train(), inputs).backward()
    return gradient(trainer.model)


@pytest.mark.parametrize("case", CASES)
def test_the_gradient_equals_trls(versions, groups, tmp_path, case):
    ours, theirs = CASES[case]
    config = build({"model.name": versions[0], "generator.max_new_tokens": LONGEST, "trainer": ours})
    model = load_model(versions[1], "float32", packed=True)
    learner = Learner(model, config.trainer, 1.0, load_terms(config, ALONE_ON_CPU))
    stats = learner.backward(pack_for_ranks(Annotator(config).from_rewards(groups), learner.limits)[0])
    expected = trl_gradient(versions, groups, tmp_path, theirs)
    assert 0 < np.concatenate(stats.clipped).mean() < 1
    assert (gradient(model) - expected).norm() < 1e-4 * expected.norm()
