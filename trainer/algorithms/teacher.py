"""Distillation: each sampled token is pushed up by as much as a teacher finds it likelier than the student does.

The teacher's logprobs come from a vLLM server before the batch is packed, or from a model in the trainer just before
the student's pass. Both give them at temperature 1 and over the whole vocabulary, since a server can score a prompt
in no other way.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import transformers
from torch import Tensor

from buffer.errors import ConfigError, first_error
from rollout.engines.vllm.http import check_url
from rollout.engines.vllm.scorer import Scorer
from rollout.model.models import load_model
from rollout.model.weights.files import is_adapter
from trainer.algorithms.objective import Effect
from trainer.compute.sharded_model import ShardedModel
from trainer.distributed.ranks import Ranks
from trainer.losses import LossInputs
from trainer.model_files.tokenizer import loading
from trainer.prefix_tree.packing import Tree
from trainer.sample import Sample
from trainer.settings import Config

LOGPROBS = "teacher_logprobs"
REQUESTS_AT_ONCE = 32
SAME_TOKENIZER = "A teacher scores the student's own token ids, so choose one with the same tokenizer."


@dataclass
class Teacher:
    """A `Term`. If it has no model of its own, a `TeacherServer` has annotated the samples already."""

    weight: float
    model: ShardedModel | None = None
    # Models pad one vocabulary to different sizes, so a student can sample an id that is past the teacher's last.
    last_id: int = 0
    metric: str = "teacher_kl"

    def annotate(self, tree: Tree, policy: ShardedModel) -> dict[str, Tensor]:
        if self.model is None:
            return {}
        tokens, targets = np.minimum(tree.tokens, self.last_id), np.minimum(tree.targets, self.last_id)
        tree = replace(tree, tokens=tokens, targets=targets)
        return {LOGPROBS: self.model.logprobs(tree, 1.0, whole_vocabulary=True)}

    def effect(self, inputs: LossInputs) -> Effect:
        kl = inputs.logprobs.detach() - inputs.arrays[LOGPROBS]
        return Effect(kl, advantage=-self.weight * kl)


def load_teacher(config: Config, ranks: Ranks) -> Teacher:
    name, weight = config.teacher.name, config.teacher.weight
    if not name:
        return Teacher(weight)
    with loading(name, "teacher.name"):
        model = load_model(name, None, packed=True).requires_grad_(False)
    last_id = model.config.get_text_config().vocab_size - 1
    return Teacher(weight, ShardedModel(model, config.trainer, 1.0, ranks), last_id)


class TeacherServer:
    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._url, self._patience = str(config.teacher.url), config.engine.timeout_s
        self._last_id = max(tokenizer.get_vocab().values())

    async def annotate(self, samples: list[Sample]) -> None:
        """Give each sample the teacher's logprob of every token. Samples with equal tokens share one request."""
        alike: dict[bytes, list[Sample]] = {}
        for sample in samples:
            alike.setdefault(sample.sequence.tokens.tobytes(), []).append(sample)
        waiting = iter(alike.values())

        async def send_requests() -> None:
            for same in waiting:
                scored = await scorer.score(np.minimum(same[0].sequence.tokens, self._last_id).tolist())
                # Nothing predicts the first token, so it has no logprob.
                logprobs = np.array([0.0, *scored], np.float32)
                for sample in same:
                    sample.arrays[LOGPROBS] = logprobs

        try:
            async with Scorer(self._url, self._patience) as scorer, anyio.create_task_group() as senders:
                for _ in range(REQUESTS_AT_ONCE):
                    senders.start_soon(send_requests)
        except ExceptionGroup as errors:
            raise first_error(errors) from None


async def check_teacher(config: Config, tokenizer: Any) -> tuple[Any, int]:
    """Refuse a teacher with another vocabulary.

    Returns the teacher's model config, or None if it is a server, and the longest context that it takes.
    """
    ours = tokenizer.get_vocab()
    if name := config.teacher.name:
        if is_adapter(Path(name)):
            raise ConfigError(
                f"teacher.name = {name!r} is a LoRA adapter. Merge it into its model, and give that folder."
            )
        with loading(name, "teacher.name"):
            model_config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            theirs = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False).get_vocab()
        if differing := ours.items() ^ theirs.items():
            token = min(differing, key=lambda item: item[::-1])[0]
            raise ConfigError(
                f"teacher.name = {name!r} has another vocabulary than the model: the token {token!r} is "
                f"{theirs.get(token, 'absent')} there and {ours.get(token, 'absent')} here. {SAME_TOKENIZER}"
            )
        return model_config, getattr(model_config.get_text_config(), "max_position_embeddings", None) or 2**31

    async with Scorer(str(config.teacher.url), config.run.connect_s) as scorer:
        if scorer.url in map(check_url, config.engine.urls):
            raise ConfigError(
                "teacher.url is in engine.urls, whose weights become the student's. Start another server."
            )
        # One id past our last is included, which only a larger vocabulary can read.
        ids = list(range(max(ours.values()) + 2))
        if await scorer.detokenize(ids) != tokenizer.decode(ids):
            raise ConfigError(
                f"The teacher at {scorer.url} has another vocabulary than the model. {SAME_TOKENIZER}"
            )
        return None, await scorer.max_context()
