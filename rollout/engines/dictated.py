"""Stands in for an engine where a task is tried on replies that are known beforehand."""

from rollout.engines.base import Completion, Request, Sampler


class Dictated:
    """It gives its replies in order, and passes any further request to `then`. Without that it repeats the last."""

    def __init__(self, replies: list[list[int]], version: str, then: Sampler | None = None) -> None:
        self._then = then
        self._replies = replies
        self._version = version
        self._turn = 0

    async def generate(self, request: Request) -> Completion:
        if self._then and self._turn >= len(self._replies):
            return await self._then.generate(request)
        tokens = self._replies[min(self._turn, len(self._replies) - 1)][: request.max_tokens]
        self._turn += 1
        kept = [[token] for token in tokens if request.top_k]
        return Completion(
            tokens=tokens, logprobs=[0.0] * len(tokens), versions=[(self._version, len(tokens))], kept=kept
        )
