"""A vLLM server as an engine. This client loads no torch."""

import base64
import math
import secrets
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
import anyio
import msgspec
from msgspec import Struct

from buffer.errors import ConfigError, SaltstreamError
from buffer.waiting import keep_trying
from rollout.engines.base import Completion, Images, Request, Status, Synced, Update
from rollout.engines.vllm.api import CONTROL, Refusal, ServerStatus, ServerUser, SyncCall
from rollout.engines.vllm.http import KEY_REFUSED, TRY_AGAIN, Logprob, check_url, excerpt, open_session
from rollout.engines.vllm.top_logprobs import logprobs_for
from rollout.errors import BadSample, EngineUnavailable, EpisodeError, NoAnswer, NotServing

T = TypeVar("T")

GENERATE = "/inference/v1/generate"
# vLLM writes NaN and -inf as this number.
NOT_A_NUMBER = -9999.0
# This is a priority. vLLM serves lower numbers first, and other requests have 0.
URGENT = -1
START_IT = "Start it with: python -m rollout.vllm_server MODEL"
CHECKS_WAIT = (
    "makes the checks after each sync wait behind episodes, and no group is committed until they end. That is only "
    "slow. Restart it with no --scheduling-policy or --scheduler-cls of your own."
)
OTHER_TOKENS = (
    "gave an image other tokens than the run did. Its --mm-processor-kwargs must be generator.image_kwargs. If they "
    "are, an earlier message holds the image's placeholder as text"
)

# Every request sets all of these. The server would fill in a missing one from the model's generation_config.json,
# and the logprobs would then belong to another distribution than the one that the trainer computes.
_PLAIN_SAMPLING = {
    "n": 1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_tokens": 0,
    "ignore_eos": True,
    "detokenize": False,
    "logprobs": 0,
}


# A request's tokens may be an array.array.
encode_json = msgspec.json.Encoder(enc_hook=array.tolist).encode


class _Candidate(Struct, gc=False):
    token_id: int
    logprob: float | None


class _Sampled(Logprob):
    # These are decoded only with top-k.
    top_logprobs: msgspec.Raw = msgspec.Raw(b"[]")


class _Logprobs(Struct):
    content: list[_Sampled] | None = None


class _Span(Struct):
    version: str
    start: int
    end: int


class _Choice(Struct):
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[_Span] | None = None


class _Details(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens_details: _Details | None = None


class _Generated(Struct):
    choices: tuple[_Choice]
    usage: _Usage
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    prompt_token_ids: list[int] | None = None


class VllmEngine:
    """If the server cannot be reached, a request is retried for `caller.lease_s`. Then the engine counts as down."""

    def __init__(self, url: str, caller: ServerUser) -> None:
        self.name = check_url(url)
        self._caller = caller
        self._open = self._completed = self._outages = 0
        self._server_id = self._adapter = ""
        self._server: ServerStatus | None = None
        self._http = open_session()

    async def generate(self, request: Request) -> Completion:
        server_id, outages = self._server_id, self._outages
        reply = await self._generate(request, logprobs=await self.logprobs_needed(request.top_k))
        if outages != self._outages and server_id and server_id != (await self.status()).id:
            raise BadSample("vLLM restarted while a request was being retried")
        choice = reply.choices[0]
        if request.images and reply.prompt_token_ids != list(request.tokens):
            raise EpisodeError(f"vLLM at {self.name} {OTHER_TOKENS}")
        if choice.finish_reason not in ("stop", "length"):
            raise BadSample(f"vLLM ended a request with {choice.finish_reason!r}")
        # A request that was sent twice may have hit what its first try left in the cache.
        details = reply.usage.prompt_tokens_details if outages == self._outages else None
        tokens, entries = choice.token_ids or [], (choice.logprobs and choice.logprobs.content) or []
        logprobs = list(map(_number, entries))
        kept: list[list[int]] = []
        if request.top_k:
            drawn = [_drawn_from(token, entry) for token, entry in zip(tokens, entries, strict=False)]
            logprobs, kept = [logprob for logprob, _ in drawn], [ids for _, ids in drawn]
        return Completion(
            tokens=tokens,
            logprobs=logprobs,
            kept=kept,
            versions=[(span.version, span.end - span.start) for span in choice.weight_versions or []],
            cached_tokens=(details and details.cached_tokens) or 0,
        )

    async def logprobs_needed(self, top_k: int) -> int:
        """How many logprobs to ask for at each token. Asking for more than the vocabulary has would kill the engine."""
        if not top_k:
            return 0
        server = self._server or await self._server_status()
        if (count := min(logprobs_for(top_k), server.vocabulary)) > server.max_logprobs:
            raise ConfigError(
                f"vLLM at {self.name} needs --max-logprobs {count} for generator.top_p and top_k. {START_IT}"
            )
        return count

    async def score(self, tokens: list[int]) -> tuple[list[float], str]:
        request = Request(tokens=tokens, max_tokens=1, salt=f"probe:{secrets.token_hex(8)}", urgent=True)
        try:
            reply = await self._generate(request, prompt_logprobs=0)
        except BadSample:
            return [], ""
        scored = zip(tokens[1:], (reply.prompt_logprobs or [])[1:], strict=False)
        spans = reply.choices[0].weight_versions
        return [_number(entry[token]) for token, entry in scored if entry], spans[0].version if spans else ""

    async def sync(self, update: Update) -> Synced:
        synced = await self._post(f"{CONTROL}/sync", SyncCall(self._caller, update), Synced)
        self._adapter = synced.adapter
        return synced

    async def sleep(self) -> None:
        await self._post(f"{CONTROL}/sleep", self._caller, dict)

    async def status(self) -> Status:
        server = await self._server_status()
        if server.missing_flags:
            raise ConfigError(f"vLLM at {self.name} needs {' '.join(server.missing_flags)}. {START_IT}")
        self._server_id = server.status.id
        progress = server.status.progress + self._completed
        warning = "" if server.urgent_first else f"vLLM at {self.name} {CHECKS_WAIT}"
        return msgspec.structs.replace(
            server.status, progress=progress, open_requests=self._open, warning=warning
        )

    async def close(self) -> None:
        with anyio.move_on_after(2, shield=True), suppress(SaltstreamError):
            await self._post_once(f"{CONTROL}/leave", self._caller, dict)
        with anyio.CancelScope(shield=True):
            await self._http.close()

    async def _server_status(self) -> ServerStatus:
        self._server = await self._post(f"{CONTROL}/status", self._caller, ServerStatus)
        return self._server

    async def _generate(self, request: Request, **extra: int) -> _Generated:
        sampling = _PLAIN_SAMPLING | {
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_k": request.top_k,
            "top_p": request.top_p,
            "stop_token_ids": request.stop_tokens,
            "seed": request.seed,
        }
        if request.stop_strings:
            text = {"detokenize": True, "skip_special_tokens": False, "spaces_between_special_tokens": False}
            sampling |= text | {"stop": request.stop_strings}
        body: dict[str, Any] = {"token_ids": request.tokens, "sampling_params": sampling | extra}
        if request.images:
            body |= _with_images(request.tokens, request.images)
        if request.salt is not None:
            body["cache_salt"] = request.salt
        if request.urgent:
            body["priority"] = URGENT
        if self._adapter:
            body["model"] = self._adapter
        self._open += 1
        try:
            reply = await self._post(GENERATE, body, _Generated)
        finally:
            self._open -= 1
        self._completed += 1
        return reply

    async def _post(self, path: str, body: object, reply: type[T]) -> T:
        return await keep_trying(lambda: self._post_once(path, body, reply), self._caller.lease_s)

    async def _post_once(self, path: str, body: object, reply: type[T]) -> T:
        try:
            async with self._http.post(self.name + path, data=encode_json(body)) as response:
                status, content = response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            self._outages += 1
            # The error's own text is left out, because it can quote the request's headers with the API key.
            reason = type(error).__name__
            raise EngineUnavailable(f"Cannot reach vLLM at {self.name} ({reason}). {START_IT}") from None
        if status == 200:
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(content, type=reply)
        raise self._failure(path, status, content)

    def _failure(self, path: str, status: int, content: bytes) -> SaltstreamError:
        where = f"vLLM at {self.name}"
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(content, type=Refusal).as_error(where)
        text = excerpt(content)
        if status == 401:
            return ConfigError(f"{where} {KEY_REFUSED}")
        if status in TRY_AGAIN:
            return EngineUnavailable(f"{where} answered {status}: {text}")
        if path == GENERATE and status == 404 and self._adapter:
            return BadSample(f"{where} restarted, and has lost the adapter")
        if path == GENERATE and status in (400, 413, 422):
            return EpisodeError(f"{where} refused a request: {text}")
        return ConfigError(
            f"The server at {self.name} answered {status} to {path}, so it is not vLLM with this release of "
            "Saltstream and the flags that training needs (--enable-scale-out, --middleware, --worker-extension-cls). "
            + START_IT
        )


async def preflight(url: str, seconds: float, top_k: int = 0) -> Status:
    """Wait for a server and check its flags, without reserving it for a run."""
    engine = VllmEngine(url, ServerUser("", "", "", lease_s=0))
    try:
        with anyio.fail_after(seconds + 60):
            status = await keep_trying(engine.status, seconds)
        await engine.logprobs_needed(top_k)
        return status
    except EngineUnavailable as error:
        raise NotServing(str(error)) from None
    except TimeoutError:
        raise NoAnswer(f"The server at {engine.name} does not answer. {START_IT}") from None
    finally:
        await engine.close()


def _with_images(tokens: Sequence[int], images: Images) -> dict[str, Any]:
    """vLLM wants a placeholder for each image, and says what it made of those. It is never given a URL to fetch."""
    short, parts = list(tokens), []
    for span in reversed(images.spans):
        short[span.start : span.end] = [images.placeholder]
    for span in images.spans:
        url = f"data:image/*;base64,{base64.b64encode(images.files[span.name]).decode()}"
        parts.append({"type": "image_url", "url": url, "uuid": span.name})
    return {"token_ids": short, "content_parts": parts, "return_token_ids": True}


def _number(entry: Logprob | _Candidate) -> float:
    return math.nan if entry.logprob is None or entry.logprob <= NOT_A_NUMBER else entry.logprob


def _drawn_from(token: int, entry: _Sampled) -> tuple[float, list[int]]:
    """The sampled token's logprob among the tokens that top-k and top-p kept, and the ids of those tokens."""
    candidates = msgspec.json.decode(entry.top_logprobs, type=list[_Candidate])
    kept = {one.token_id: value for one in candidates if not math.isnan(value := _number(one))}
    kept[token] = _number(entry)
    # The probabilities add up to 1 already, unless more tokens tied for the last place than were asked for.
    return kept[token] - math.log(sum(map(math.exp, kept.values()))), list(kept)
