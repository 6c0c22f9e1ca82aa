"""Asks any vLLM server for the logprobs of given tokens. It uses public routes, and needs none of our flags."""

import math
from typing import Self, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from buffer.errors import ConfigError, SaltstreamError
from buffer.waiting import keep_trying
from rollout.engines.vllm.http import KEY_REFUSED, TRY_AGAIN, Logprob, check_url, excerpt, open_session
from rollout.errors import EngineUnavailable

T = TypeVar("T")

# One answer may take this long, even if the patience is shorter.
LEAST_SECONDS = 30.0


class _Model(Struct):
    max_model_len: int


class _Models(Struct):
    data: list[_Model]


class _Text(Struct):
    prompt: str


class _Choice(Struct):
    prompt_logprobs: list[dict[int, Logprob] | None]


class _Completion(Struct):
    choices: tuple[_Choice]


class Scorer:
    """The scorer waits `patience` seconds for an outage to end, and as long for one answer."""

    def __init__(self, url: str, patience: float) -> None:
        self.url, self._patience = check_url(url), patience
        self._http = open_session(max(patience, LEAST_SECONDS))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def max_context(self) -> int:
        """The most tokens that the server can score. It needs room to sample one more."""
        return (await self._call("/v1/models", None, _Models)).data[0].max_model_len - 1

    async def detokenize(self, tokens: list[int]) -> str:
        return (await self._call("/detokenize", {"tokens": tokens}, _Text)).prompt

    async def score(self, tokens: list[int]) -> list[float]:
        """The logprob of each token after the first."""
        body = {"prompt": tokens, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        entries = (await self._call("/v1/completions", body, _Completion)).choices[0].prompt_logprobs
        found = [
            entry[token].logprob
            for token, entry in zip(tokens, entries, strict=False)
            if entry and token in entry
        ]
        logprobs = [value for value in found if value is not None and math.isfinite(value)]
        if len(logprobs) != len(tokens) - 1:
            raise SaltstreamError(
                f"The teacher at {self.url} gave no logprob for some tokens. Look at its log."
            )
        return logprobs

    async def _call(self, path: str, body: object, reply: type[T]) -> T:
        return await keep_trying(lambda: self._call_once(path, body, reply), self._patience)

    async def _call_once(self, path: str, body: object, reply: type[T]) -> T:
        where = f"The teacher at {self.url}"
        try:
            async with self._http.request("POST" if body else "GET", self.url + path, json=body) as response:
                status, content = response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            # The error's own text is left out, because it can quote the request's headers with the API key.
            reason = type(error).__name__
            raise EngineUnavailable(
                f"{where} does not answer ({reason}). Start it with: vllm serve MODEL"
            ) from None
        if status in TRY_AGAIN:
            raise EngineUnavailable(f"{where} answered {status}. Look at its log.")
        if status == 401:
            raise ConfigError(f"{where} {KEY_REFUSED}")
        try:
            return msgspec.json.decode(content, type=reply)
        except msgspec.DecodeError:
            raise ConfigError(
                f"{where} answered {status} to {path}: {excerpt(content)}. teacher.url must be a vLLM server."
            ) from None
