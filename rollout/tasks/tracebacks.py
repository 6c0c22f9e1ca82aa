"""Errors and stacks of the user's code as text, without the frames of ours that lead into it."""

import asyncio
import importlib
import selectors
import sys
import threading
import traceback
from pathlib import Path

from buffer.text import shortened
from rollout.limits import ERROR_CHARS

_NOT_THE_USERS = (
    str(Path(__file__).parents[1]),
    str(Path(asyncio.__file__).parent),
    threading.__file__,
    "<frozen",
    selectors.__file__,
    importlib.__file__,
)


def format_error(error: BaseException) -> str:
    """One line that names the exception, then the user's part of its traceback."""
    summary = shortened("".join(traceback.format_exception_only(error)).strip(), ERROR_CHARS)
    frames = _users_frames(traceback.extract_tb(error.__traceback__))
    return f"{summary}\nTraceback (most recent call last):\n{frames}{summary}" if frames else summary


def format_stack(thread_id: int | None) -> str:
    """Where in the user's code a thread is right now. Empty if it is in none."""
    frame = sys._current_frames().get(thread_id or 0)
    return _users_frames(traceback.extract_stack(frame)).rstrip() if frame else ""


def _users_frames(frames: traceback.StackSummary) -> str:
    return "".join(traceback.format_list([f for f in frames if not f.filename.startswith(_NOT_THE_USERS)]))
