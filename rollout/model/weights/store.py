"""Files at an fsspec URL. Credentials come from the environment, so that none is ever in Redis."""

import errno
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from buffer.errors import ConfigError, SaltstreamError
from rollout.errors import StoreUnavailable, WeightsUnreadable


def is_url(location: str) -> bool:
    return "://" in location


@contextmanager
def _opened(url: str) -> Iterator[tuple[Any, str]]:
    """Yields the file system and the path in it, and turns each backend's own errors into ours."""
    import fsspec

    if "::" in url or re.match(r"\w+://[^/]*:[^/]*@", url):
        raise ConfigError("weights.url must be one plain URL. Put its credentials in the environment.")
    try:
        system, path = fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        hint = 'Run: pip install "saltstream[s3]"' if url.startswith("s3") else "Check its scheme."
        raise ConfigError(f"Cannot use weights.url ({str(error).rstrip('.')}). {hint}") from None
    try:
        yield system, path
    except SaltstreamError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise WeightsUnreadable(f"{url} is missing.") from None
    except Exception as error:
        # A disk is full. The caller knows which one, and explains that.
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
            raise ConfigError(
                f"Access to {url} was denied ({error}). Check the bucket's name, and this process's "
                "credentials, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            ) from None
        raise StoreUnavailable(f"Cannot use {url} ({type(error).__name__}: {error}).") from None


def read(url: str) -> bytes:
    with _opened(url) as (system, path):
        return bytes(system.cat_file(path))


def download(url: str, file: Path, on_progress: Callable[[], object]) -> None:
    from fsspec.callbacks import Callback

    with _opened(url) as (system, path):
        system.get_file(path, str(file), callback=Callback(hooks={"progress": lambda *_: on_progress()}))


def upload(file: Path, url: str) -> None:
    with _opened(url) as (system, path):
        # Folders are made only on a real file system. In an object store, `makedirs` would create a bucket.
        if path.startswith("/"):
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        system.put_file(str(file), path)


def names_in(url: str) -> list[str]:
    with _opened(url) as (system, path):
        paths = system.ls(path, detail=False) if system.exists(path) else []
        return [found.rstrip("/").rpartition("/")[2] for found in paths]


def remove(url: str) -> None:
    with _opened(url) as (system, path):
        if system.exists(path):
            system.rm(path, recursive=True)
