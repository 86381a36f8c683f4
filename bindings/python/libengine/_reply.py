"""A request under way."""

import asyncio
from collections.abc import AsyncIterator, Generator, Iterator
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ._marshal import filled
from ._native import EngineError, call
from .types import Completion, RequestStatus, StreamedCall

if TYPE_CHECKING:
    from ._engine import Engine


class Piece(NamedTuple):
    text: str
    is_reasoning: bool = False
    # Which of a request's `n` replies it belongs to.
    reply: int = 0

    @property
    def call(self) -> StreamedCall | None:
        """With `stream_tool_calls`: the call whose JSON arguments the text is part of."""
        return None


class CallPiece(Piece):
    """Its call is not a field, so that every piece still unpacks into three values."""

    _call: StreamedCall

    @classmethod
    def of(cls, piece: Piece, call: StreamedCall) -> Self:
        made = cls(*piece)
        made._call = call
        return made

    @property
    def call(self) -> StreamedCall:
        return self._call


def _is_first_answer(piece: Piece) -> bool:
    return not (piece.is_reasoning or piece.call or piece.reply)


def _promise() -> Future[Any]:
    """A future that a cancelled asyncio task cannot cancel under the dispatcher."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Reply:
    """Iterate over it for the answer's text, with `for` or `async for`; `result()` or `await` gives its completion.

    Leaving a loop early, Ctrl-C and cancelling the task that waits all cancel the request. Python closes an
    `async for` that is left only later; leaving `async with` cancels the request at once, and waits for its end.
    """

    def __init__(self, engine: "Engine", request_id: int) -> None:
        self.id = request_id
        self._engine = engine
        self._outcome: Future[Completion] = _promise()
        # A chain that threads and tasks can both follow: each link gives a piece and the next link, or None.
        self._has_text = False
        self._first = self._last = _promise()

    def done(self) -> bool:
        return self._outcome.done()

    def status(self) -> RequestStatus:
        return filled(RequestStatus, "engine_request_status", self._engine._handle, self.id)

    def cancel(self) -> None:
        """The request completes as "cancelled", with its text so far."""
        with suppress(EngineError):  # A closed engine has ended it already.
            call("engine_cancel", self._engine._handle, self.id)

    def result(self) -> Completion:
        """Waits for the end. A request that failed raises EngineError."""
        try:
            return self._outcome.result()
        finally:
            self._abandon()

    def pieces(self) -> Iterator[Piece]:
        """The text as it comes, of all `n` replies, with the reasoning if `stream_reasoning` is set."""
        try:
            link = self._first
            while found := link.result():
                piece, link = found
                yield piece
            self._outcome.result()
        finally:
            self._abandon()

    async def async_pieces(self) -> AsyncIterator[Piece]:
        try:
            link = self._first
            while found := await asyncio.wrap_future(link):
                piece, link = found
                yield piece
            self._outcome.result()
        finally:
            await self._abandon_async()

    def __iter__(self) -> Iterator[str]:
        return (piece.text for piece in self.pieces() if _is_first_answer(piece))

    def __aiter__(self) -> AsyncIterator[str]:
        return (piece.text async for piece in self.async_pieces() if _is_first_answer(piece))

    def __await__(self) -> Generator[Any, None, Completion]:
        return self._result_async().__await__()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._abandon_async()

    async def _result_async(self) -> Completion:
        try:
            return await asyncio.wrap_future(self._outcome)
        finally:
            await self._abandon_async()

    def _abandon(self) -> None:
        """Waits for the end, so that a session is free for its next turn; but not for a host that has to step."""
        if not self.done():
            self.cancel()
            if self._engine._steps_itself and not self._engine._dispatcher.needs_this_thread():
                wait([self._outcome])

    async def _abandon_async(self) -> None:
        if not self.done():
            self.cancel()
            if self._engine._steps_itself:
                with suppress(EngineError):
                    await asyncio.wrap_future(self._outcome)

    def _add(self, piece: Piece) -> None:
        link, self._last = self._last, _promise()
        link.set_result((piece, self._last))
        self._has_text |= not piece.call

    def _end(self, outcome: Completion | Exception) -> None:
        if isinstance(outcome, Exception):
            self._outcome.set_exception(outcome)
        else:
            if not self._has_text and outcome.text:  # Without `stream`, the text is one piece.
                self._add(Piece(outcome.text))
            self._outcome.set_result(outcome)
        self._last.set_result(None)
