"""What every client of a vLLM server needs: its address, its API key, and a session."""

from urllib.parse import urlsplit

import aiohttp
from msgspec import Struct

from buffer.errors import ConfigError
from buffer.text import without_password
from rollout.variables import own_variable

API_KEY = "VLLM_API_KEY"
KEY_REFUSED = f"did not accept the API key. Put its key in ${API_KEY}."
# A request that gets one of these HTTP statuses is sent again.
TRY_AGAIN = (408, 429, 500, 502, 503, 504)


class Logprob(Struct):
    logprob: float | None


def check_url(url: str) -> str:
    """The server's root, from a URL as people write it."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(f"{without_password(url)!r} is not an engine URL. Write it as http://host:port.")
    if parts.username or parts.query:
        raise ConfigError(f"An engine URL may hold no credentials or query. Put an API key in ${API_KEY}.")
    return url.rstrip("/").removesuffix("/v1")


def open_session(seconds_per_request: float | None = None) -> aiohttp.ClientSession:
    headers = {"Content-Type": "application/json"}
    if key := _api_key():
        headers["Authorization"] = f"Bearer {key}"
    return aiohttp.ClientSession(
        # Connections are not limited, so that a sync never queues behind requests. We close an idle one before vLLM
        # does, which is after 5 s.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(total=seconds_per_request, sock_connect=10),
        headers=headers,
    )


def excerpt(reply: bytes) -> str:
    """The start of a reply, for an error message. The API key is masked, since a proxy may echo it."""
    text, key = reply.decode(errors="replace"), _api_key()
    return (text.replace(key, "***") if key else text)[:300]


def _api_key() -> str:
    return own_variable(API_KEY).strip()
