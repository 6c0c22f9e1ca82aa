"""The buffer between the trainer and its workers: all access to Redis, the messages in it and the staleness policy."""

from buffer.errors import ConfigError, SaltstreamError
from buffer.messages import Batch, Group, Probe, TokenSequence, Trajectory
from buffer.run import Plan, Run, open_run

__all__ = [
    "Batch",
    "ConfigError",
    "Group",
    "Plan",
    "Probe",
    "Run",
    "SaltstreamError",
    "TokenSequence",
    "Trajectory",
    "open_run",
]
