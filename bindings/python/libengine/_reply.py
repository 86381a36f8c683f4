"""A request under way."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ._marshal import filled
from ._native import EngineError, call
from ._time import Timer
from .types import Completion, Duration, RequestStatus, StreamedCall

if TYPE_CHECKING:
    from ._engine import Engine

DoneCallback = Callable[[Future[Completion]], object]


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


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


class Reply(Future[Completion]):
    """Iterate over it for the answer's text, with `for` or `async for`; `result()` or `await` gives its completion.

    It is a running future of `concurrent.futures`, and asyncio's functions take it as they take a task.

    Leaving a loop early, Ctrl-C and cancelling the task that waits all cancel the request. Python closes an
    `async for` that is left only later; leaving `with` or `async with` cancels at once, and waits for the end.
    """

    def __init__(self, engine: "Engine", request_id: int) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.id = request_id
        self._engine = engine
        # A chain that threads and tasks can both follow: each link gives a piece and the next link, or None.
        self._has_text = False
        self._first = self._last = _promise()
        self._loop_callbacks: list[DoneCallback] = []

    def status(self) -> RequestStatus:
        return filled(RequestStatus, "engine_request_status", self._engine._handle, self.id)

    def cancel(self) -> bool:
        """The request completes as "cancelled", with its text so far. As there is still a result, this gives False."""
        with suppress(EngineError):  # A closed engine has ended it already.
            call("engine_cancel", self._engine._handle, self.id)
        return False

    def result(self, timeout: Duration | None = None) -> Completion:
        """Waits for the end. A request that failed raises EngineError. After a TimeoutError the request goes on."""
        return self._result_within(Timer(timeout))

    def exception(self, timeout: Duration | None = None) -> BaseException | None:
        self._wait(self, Timer(timeout))
        return super().exception()

    def add_done_callback(self, fn: DoneCallback) -> None:
        """One that a task adds runs on its event loop. Any other runs on the engine's thread, and must not wait."""
        loop = running_loop()
        if loop is None:
            super().add_done_callback(fn)
            return

        def run_unless_removed() -> None:
            if fn in self._loop_callbacks:
                self._loop_callbacks.remove(fn)
                fn(self)

        def hand_to_loop(_: object) -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(run_unless_removed)

        self._loop_callbacks.append(fn)
        super().add_done_callback(hand_to_loop)

    def remove_done_callback(self, fn: DoneCallback) -> int:
        """Removes a callback that a task has added, as `asyncio.wait` needs to, and tells how often it was there."""
        count = self._loop_callbacks.count(fn)
        for _ in range(count):
            self._loop_callbacks.remove(fn)
        return count

    def pieces(self, timeout: Duration | None = None) -> Iterator[Piece]:
        """The text as it comes, of all `n` replies, with the reasoning if `stream_reasoning` is set.

        If the reply has not ended after `timeout`, it is cancelled, and TimeoutError is raised.
        """
        return self._pieces(Timer(timeout))

    async def async_pieces(self) -> AsyncIterator[Piece]:
        async with self:
            link = self._first
            while found := await asyncio.wrap_future(link):
                piece, link = found
                yield piece
            await self

    def __iter__(self) -> Iterator[str]:
        return self._texts(Timer(None))

    def __aiter__(self) -> AsyncIterator[str]:
        return (piece.text async for piece in self.async_pieces() if _is_first_answer(piece))

    def __await__(self) -> Generator[Any, None, Completion]:
        return self._async_result().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandon()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self.done():
            self.cancel()
            if self._engine._steps_itself:
                await asyncio.wait([self])  # type: ignore[type-var]

    async def _async_result(self) -> Completion:
        async with self:
            await asyncio.wait([self])  # type: ignore[type-var]
        return self.result()

    def _result_within(self, timer: Timer) -> Completion:
        self._wait(self, timer)
        return super().result()

    def _pieces(self, timer: Timer) -> Iterator[Piece]:
        with self:
            link = self._first
            while True:
                self._wait(link, timer)
                if link.result() is None:
                    break
                piece, link = link.result()
                yield piece
                if not self.done():  # A slow reader never has to wait.
                    timer.check()
            self.result()

    def _texts(self, timer: Timer) -> Iterator[str]:
        return (piece.text for piece in self._pieces(timer) if _is_first_answer(piece))

    def _wait(self, future: Future[Any], timer: Timer) -> None:
        """Waits for the reply, or for a link of its chain."""
        if future.done():
            return
        if self._engine._dispatcher is threading.current_thread():
            raise RuntimeError("a done callback cannot wait for a reply, as it runs on the thread that delivers them")
        try:
            # Unlike `result`, this does not raise the request's own error.
            Future.exception(future, timer.left())
        except TimeoutError:
            raise timer.error() from None
        except BaseException:
            self._abandon()
            raise

    def _abandon(self) -> None:
        """Waits for the end, so that a session is free for its next turn; but not for a host that has to step."""
        if not self.done():
            self.cancel()
            if self._engine._steps_itself and not self._engine._dispatcher.needs_this_thread():
                super().exception()

    def _add(self, piece: Piece) -> None:
        link, self._last = self._last, _promise()
        link.set_result((piece, self._last))
        self._has_text |= not piece.call

    def _end(self, outcome: Completion | Exception) -> None:
        if isinstance(outcome, Completion) and outcome.text and not self._has_text:
            self._add(Piece(outcome.text))  # Without `stream`, the text is one piece.
        # The chain ends first, so that a done callback can read it.
        self._last.set_result(None)
        if isinstance(outcome, Exception):
            self.set_exception(outcome)
        else:
            self.set_result(outcome)
