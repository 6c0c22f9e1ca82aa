"""What can go wrong in a worker, sorted by whose fault it is."""

import traceback

from buffer.errors import ConfigError, SaltstreamError, Unavailable, first_error


class EpisodeError(SaltstreamError):
    """The environment or the prompt is at fault. It uses one of the prompt's retries."""


class TaskRaised(EpisodeError):
    """The user's code raised an exception."""


class TimedOut(EpisodeError):
    """A call into the user's code took longer than `env.timeout_s`."""


class Interrupted(SaltstreamError):
    """Another prompt in the same process may be at fault. This one is played again, and uses no retry."""


class BadSample(SaltstreamError):
    """An engine's answer cannot be trained on. Its group is discarded, and the prompt uses no retry."""


class EngineUnavailable(Unavailable):
    """The engine is down or stuck. The worker returns its leases and waits for the engine."""


class NoAnswer(ConfigError):
    """Nothing answers at an engine's URL."""


class NotServing(NoAnswer):
    """The call failed outright, so the server is not merely busy."""


class EngineTaken(SaltstreamError):
    """The engine serves another live run."""

    exit_code = 2


class WeightsUnreadable(SaltstreamError):
    """A version's files are missing or damaged. The engine was left as it was."""


class StoreUnavailable(Unavailable):
    """The place where weights are published cannot be reached at the moment."""


class WrongWeights(SaltstreamError):
    """The engine does not compute what the trainer's weights do."""

    permanent = True


class StaleCache(SaltstreamError):
    """The engine served KV that a salt or a flush should have put out of reach."""

    permanent = True


def as_own_error(raised: Exception) -> SaltstreamError:
    """An unexpected exception is a fault of ours that some row or reply has brought out. It costs only that episode."""
    error = first_error(raised)
    if isinstance(error, SaltstreamError):
        return error
    details = "".join(traceback.format_exception(error))
    return EpisodeError(f"The worker could not play this prompt: {error!r:.200}\n{details}")
