"""Questions and answers in both directions over one socket, with errors and cancellation.

While one side works on a question, it may ask questions back. For example:

    worker                                  task's process
    Ask(1, Play)                    -->
                                    <--     Ask(1, Generate, within=1)
    Answer(1, completion)           -->
                                    <--     Answer(1, trajectories)
"""

import asyncio
import itertools
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from typing import Any

import anyio
import msgspec
from msgspec import Struct

from buffer.errors import SaltstreamError
from buffer.messages import array_decoder, encode_arrays
from buffer.text import printable
from buffer.waiting import in_background
from rollout import errors
from rollout.tasks.processes.protocol import Notice, Question

Answerer = Callable[[Question, int], Awaitable[Any]]
"""Takes a question and its number, and returns the answer."""

_LENGTH_BYTES = 4  # in front of each frame
_decoder = cache(array_decoder)


class _Frame(Struct, tag=True, array_like=True):
    number: int  # of the question. Each side numbers its own from 1


class _Ask(_Frame):
    question: Question
    within: int  # the other side's question that this one serves, or 0


class _Answer(_Frame):
    value: bytes


class _Failure(_Frame):
    kind: str  # the name of a class in rollout.errors
    text: str


class _Cancel(_Frame):
    pass


def _cancelled(ask: _Ask) -> _Failure:
    return _Failure(ask.number, "Interrupted", "The call was cancelled")


class Call:
    """A question that has been asked. It lasts until the other side replies, even if nobody waits for that any more."""

    def __init__(self, answer_back: Answerer | None, cancel: Callable[[], None]) -> None:
        self.reply: asyncio.Future[_Answer | SaltstreamError] = asyncio.get_running_loop().create_future()
        self.answer_back = answer_back
        self.asked_back: set[anyio.CancelScope] = set()
        self._cancel = cancel

    async def result(self, kind: Any) -> Any:
        """The answer as a `kind`. Cancelling this cancels the work on both sides."""
        try:
            reply = await asyncio.shield(self.reply)
        finally:
            self.answer_back = None
            for scope in self.asked_back:
                scope.cancel()
            if not self.reply.done():
                self._cancel()
        if isinstance(reply, SaltstreamError):
            raise reply
        return _decoder(kind)(reply.value)


class Channel:
    """Messages can be sent at once. They wait in the outbox until `run` has a socket."""

    def __init__(
        self, *, answer: Answerer | None = None, notice: Callable[[Notice], None] | None = None
    ) -> None:
        self.heard = 0  # frames so far
        self.answering: dict[int, tuple[anyio.CancelScope, asyncio.Task[None]]] = {}
        self._answer = answer
        self._notice = notice
        self._numbers = itertools.count(1)
        self._calls: dict[int, Call] = {}
        self._outbox = bytearray()
        self._has_mail = asyncio.Event()

    def ask(self, question: Question, *, within: int = 0, answer_back: Answerer | None = None) -> Call:
        number = next(self._numbers)
        self.send(_Ask(number, question, within))
        call = self._calls[number] = Call(answer_back, lambda: self.send(_Cancel(number)))
        return call

    def send(self, frame: _Frame | Notice) -> None:
        data = encode_arrays(frame)
        self._outbox += len(data).to_bytes(_LENGTH_BYTES) + data
        self._has_mail.set()

    def fail_calls(self, error: Callable[[], SaltstreamError]) -> None:
        """The other side will never reply."""
        while self._calls:
            self._calls.popitem()[1].reply.set_result(error())

    async def run(self, connection: socket.socket) -> None:
        """Returns when the other side has gone, or has sent something that is no frame."""
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        decode = _decoder(_Ask | _Answer | _Failure | _Cancel | Notice)

        async def write() -> None:
            with suppress(OSError):
                while await self._has_mail.wait():
                    self._has_mail.clear()
                    mail, self._outbox = self._outbox, bytearray()
                    writer.write(mail)
                    await writer.drain()

        try:
            async with in_background(write):
                with suppress(OSError, EOFError, msgspec.DecodeError):
                    while True:
                        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
                        self._receive(decode(await reader.readexactly(length)))
        finally:
            writer.transport.abort()
            for scope, _ in self.answering.values():
                scope.cancel()

    def _receive(self, frame: _Ask | _Answer | _Failure | _Cancel | Notice) -> None:
        self.heard += 1
        match frame:
            case _Ask():
                self._start_answering(frame)
            case _Answer(number) if number in self._calls:
                self._calls.pop(number).reply.set_result(frame)
            case _Failure(number, kind, text) if number in self._calls:
                self._calls.pop(number).reply.set_result(getattr(errors, kind)(text))
            case _Cancel(number) if number in self.answering:
                self.answering[number][0].cancel()
            case _ if self._notice and isinstance(frame, Notice):
                self._notice(frame)

    def _start_answering(self, ask: _Ask) -> None:
        served = self._calls.get(ask.within)
        if answer := served.answer_back if served else self._answer:
            scope, siblings = anyio.CancelScope(), served.asked_back if served else set()
            siblings.add(scope)
            task = asyncio.create_task(self._reply(ask, answer, scope))
            task.add_done_callback(lambda _: siblings.discard(scope))
            self.answering[ask.number] = scope, task
        else:  # we have given up the call that this question serves
            self.send(_cancelled(ask))

    async def _reply(self, ask: _Ask, answer: Answerer, scope: anyio.CancelScope) -> None:
        reply: _Frame = _cancelled(ask)
        try:
            with scope:
                reply = _Answer(ask.number, encode_arrays(await answer(ask.question, ask.number)))
        except Exception as raised:
            error = errors.as_own_error(raised)
            kind = next(kind for kind in type(error).__mro__ if hasattr(errors, kind.__name__))
            reply = _Failure(ask.number, kind.__name__, printable(str(error)))
        finally:
            del self.answering[ask.number]
            self.send(reply)
