"""Streams, events and graphs. Work is done at once, so a stream only says whose work a wait is for."""

import itertools
from contextlib import contextmanager

import torch

from tests.support.simulated_gpu import shim
from tests.support.simulated_gpu.waiting import note_wait

_ids = itertools.count()
_by_id = {}


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.priority = torch.device("cuda", 0), priority
        self.stream_id = next(_ids)
        self.capturing = False
        _by_id[self.stream_id] = self

    def __repr__(self):
        return f"<stream {self.stream_id}>" if self.stream_id else "<default stream>"

    def synchronize(self):
        note_wait("synchronize", self)

    def query(self):
        return True

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        """Only the GPU waits for this, and the host goes on."""

    def wait_stream(self, other):
        """Only the GPU waits for this, and the host goes on."""


_DEFAULT = Stream()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self._stream = None

    def record(self, stream=None):
        self._stream = stream or current_stream()

    def synchronize(self):
        if self._stream:
            note_wait("synchronize", self._stream)

    def query(self):
        return True

    def wait(self, stream=None):
        """Only the GPU waits for this, and the host goes on."""


def default_stream(device=None):
    return _DEFAULT


def current_stream(device=None):
    return _by_id[shim.library.current_stream()]


def set_stream(chosen):
    shim.library.set_stream(chosen.stream_id)


@contextmanager
def stream(chosen):
    before = current_stream()
    set_stream(chosen or before)
    try:
        yield
    finally:
        set_stream(before)


def synchronize(device=None):
    note_wait("synchronize", None)


def is_current_stream_capturing():
    return current_stream().capturing


@contextmanager
def graph(recording, pool=None, on=None, capture_error_mode="global"):
    """Unlike a real capture, this one also computes its operators, and keeps all their results in memory."""
    on = on or Stream()
    on.capturing = True
    try:
        with stream(on), recording:
            yield
    finally:
        on.capturing = False
