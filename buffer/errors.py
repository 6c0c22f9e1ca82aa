"""The failures that a user is told about in plain words, without a traceback of ours."""

import errno


class SaltstreamError(Exception):
    """Something failed while running. The message names the cause and the fix."""

    exit_code = 1
    # Whether restarting the process cannot help, even though its config is valid.
    permanent = False


class ConfigError(SaltstreamError):
    """A setting, an input file or a server's set-up is wrong, so trying again cannot help."""

    exit_code = 2


class Unavailable(SaltstreamError):
    """A server cannot be used at the moment, and may come back."""


class RedisUnavailable(Unavailable):
    """Redis is unreachable, still loading, or refusing writes."""


class GroupTooLarge(SaltstreamError):
    """Redis cannot take a group. It counts as a failure of its prompt."""


class Replaced(SaltstreamError):
    """Another trainer has taken the run over, so this one may write nothing more."""

    def __init__(self) -> None:
        super().__init__("Another trainer took over this run while this one was unresponsive. Stopping.")


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def first_error(error: BaseException) -> BaseException:
    """Unwrap the exception groups that task groups put around a failure."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
