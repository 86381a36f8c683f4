"""The thread that hands an engine's events to their replies."""

import ctypes as c
import threading
from collections.abc import Callable

from ._generated import CHOICES, EngineCompletion, EngineEvent, EngineStreamedCall
from ._marshal import decode
from ._native import UNSET, EngineError, call, library
from ._reply import CallPiece, Piece, Reply
from .types import Completion


def _outcome(raw: EngineCompletion) -> Completion | EngineError:
    if raw.status:
        return EngineError(raw.status, c.string_at(raw.error, raw.error_len).decode())
    completion: Completion = decode(raw)
    return completion


def _piece(event: EngineEvent) -> Piece:
    piece = Piece(c.string_at(event.text, event.text_len).decode(), bool(event.is_reasoning), event.reply)
    return CallPiece.of(piece, decode(EngineStreamedCall.from_address(event.call))) if event.call else piece


class Dispatcher(threading.Thread):
    """It refers to the engine only through unfinished replies, so an idle engine can be collected."""

    def __init__(self, handle: int) -> None:
        super().__init__(name="engine-events", daemon=True)
        self._engine_handle = handle
        # Held from a submission until its reply is listed, as its first event may come sooner.
        self._lock = threading.Lock()
        self._submitter = 0
        self._replies: dict[int, Reply] = {}

    def submit(self, start: Callable[[], Reply]) -> Reply:
        if not self.is_alive():  # The library refuses. In a forked child, the lock may be held for good.
            return start()
        with self._lock:
            self._submitter = threading.get_ident()
            try:
                reply = start()
                self._replies[reply.id] = reply
                return reply
            finally:
                self._submitter = 0

    def needs_this_thread(self) -> bool:
        """The collector may close an abandoned loop on any thread, at any moment."""
        return threading.get_ident() in (self.ident, self._submitter)

    def run(self) -> None:
        try:
            while True:
                call("engine_wait", self._engine_handle, UNSET)
                while address := call("engine_poll_event", self._engine_handle):
                    try:
                        self._deliver(EngineEvent.from_address(address))
                    finally:
                        library.engine_free(address)
        except EngineError:
            with self._lock:
                orphans, self._replies = self._replies, {}
            for reply in orphans.values():
                reply._end(EngineError(CHOICES["ERROR"]["cancelled"], "the engine was closed"))

    def _deliver(self, event: EngineEvent) -> None:
        with self._lock:
            reply = self._replies.pop(event.id, None) if event.completion else self._replies.get(event.id)
        if reply is None:  # Ctrl-C can come between a submission and its listing.
            return
        if event.completion:
            reply._end(_outcome(EngineCompletion.from_address(event.completion)))
        else:
            reply._add(_piece(event))
