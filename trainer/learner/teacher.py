"""The teacher's logprob of each sampled token, from a model in the trainer or from a vLLM server.

Both give it at temperature 1 and over the whole vocabulary, since a server scores a prompt in no other way.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import anyio
import msgspec
import numpy as np
import torch
import transformers
from torch import Tensor

from buffer.errors import ConfigError, first_error
from buffer.messages import Group, TokenSequence
from rollout.engines.vllm.http import check_url
from rollout.engines.vllm.scorer import Scorer
from rollout.model.weights.files import is_adapter
from trainer.distributed.ranks import Ranks
from trainer.model.sharded_model import ShardedModel
from trainer.model.tokenizer import loading
from trainer.prefix_tree.packing import Tree
from trainer.settings import Config, TrainerSettings

TEACHER = "teacher_logprobs"  # their name in `TokenSequence.arrays`
REQUESTS = 32  # that a server is sent at once
SAME_TOKENIZER = "A teacher scores the student's own token ids, so choose one with the same tokenizer."


class LocalTeacher:
    def __init__(self, model: Any, settings: TrainerSettings, ranks: Ranks) -> None:
        self._last_id = model.config.get_text_config().vocab_size - 1
        self.model = ShardedModel(model.requires_grad_(False), settings, 1.0, ranks)

    @torch.no_grad()
    def logprobs(self, tree: Tree) -> Tensor:
        """[sampled tokens]. Models pad one vocabulary to different sizes, so an id may be past the teacher's."""
        tokens, targets = (np.minimum(ids, self._last_id) for ids in (tree.tokens, tree.targets))
        return self.model.logprobs(replace(tree, tokens=tokens, targets=targets), 1.0, whole_vocabulary=True)


class RemoteTeacher:
    def __init__(self, config: Config, tokenizer: Any) -> None:
        self._url, self._patience = str(config.teacher.url), config.engine.timeout_s
        self._last_id = max(tokenizer.get_vocab().values())  # a student can sample the padding after it

    async def score(self, groups: list[Group]) -> list[Group]:
        """Copies of `groups`, in which each sequence has the teacher's logprobs. Equal sequences are sent once."""
        scored: dict[bytes, np.ndarray[Any, Any]] = {}
        distinct = {s.tokens.tobytes(): s.tokens for group in groups for s in group.sequences}
        waiting = iter(distinct.items())

        async def send() -> None:
            for key, tokens in waiting:
                scored[key] = np.array(
                    await scorer.score(np.minimum(tokens, self._last_id).tolist()), np.float32
                )

        try:
            async with Scorer(self._url, self._patience) as scorer, anyio.create_task_group() as requests:
                for _ in range(REQUESTS):
                    requests.start_soon(send)
        except ExceptionGroup as errors:
            raise first_error(errors) from None

        def taught(sequence: TokenSequence) -> TokenSequence:
            logprobs = scored[sequence.tokens.tobytes()][sequence.sampled() - 1]
            return msgspec.structs.replace(sequence, arrays=sequence.arrays | {TEACHER: logprobs})

        return [group.with_sequences(taught) for group in groups]


async def check_teacher(config: Config, tokenizer: Any) -> tuple[Any, int]:
    """Refuses a teacher with another vocabulary. Returns its model config if it is local, and the context it takes."""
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
        ids = list(range(max(ours.values()) + 2))  # one more, which only a larger vocabulary can read
        if await scorer.detokenize(ids) != tokenizer.decode(ids):
            raise ConfigError(
                f"The teacher at {scorer.url} has another vocabulary than the model. {SAME_TOKENIZER}"
            )
        return None, await scorer.max_context()
