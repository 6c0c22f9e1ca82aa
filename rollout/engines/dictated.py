"""Stands in for an engine where a task is tried on replies that are known beforehand."""

from rollout.engines.base import Completion, Request


class Dictated:
    """It gives its replies in order, and repeats its last reply if the task asks for more."""

    def __init__(self, replies: list[list[int]], label: str) -> None:
        self._replies = replies
        self._label = label
        self._turn = 0

    async def generate(self, request: Request) -> Completion:
        tokens = self._replies[min(self._turn, len(self._replies) - 1)][: request.max_tokens]
        self._turn += 1
        kept = [[token] for token in tokens if request.top_k]
        return Completion(
            tokens=tokens, logprobs=[0.0] * len(tokens), labels=[(self._label, len(tokens))], kept=kept
        )
