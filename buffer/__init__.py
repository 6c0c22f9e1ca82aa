"""What trainer and workers share: messages, staleness policy and all access to Redis."""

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
