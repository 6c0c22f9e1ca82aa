"""Makes text from users and models safe to put in Redis's streams, in logs and on a terminal."""

import re

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CREDENTIALS = re.compile(r"(?<=://)\S*@|(?<=password=)[^&\s]*")


def printable(text: str) -> str:
    """Escape the characters that a terminal would obey instead of showing. Newlines and tabs stay."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def without_password(url: str) -> str:
    """For example, redis://user:secret@host:6379 becomes redis://host:6379."""
    return _CREDENTIALS.sub("", url if "://" in url else url.rpartition("@")[2])


def shortened(text: str, most: int) -> str:
    """Cut a long text in the middle, because tracebacks and prompts say most at their two ends."""
    return text if len(text) <= most else f"{text[: most // 2]} [...] {text[-most // 2 :]}"
