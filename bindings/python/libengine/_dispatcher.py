"""The thread that hands an engine's events to their replies."""

import ctypes as c
import threading
from collections.abc import Callable

from ._generated import CHOICES, EngineCompletion
from ._marshal import take_bytes, take_struct
from ._native import UNSET, EngineError, call, library
from ._reply import CallPiece, Piece, Reply
from .types import Completion, StreamedCall


def _take_outcome(address: int) -> tuple[int, Completion | Exception]:
    raw = EngineCompletion.from_address(address)
    if not raw.status:
        return raw.id, take_struct(Completion, address)
    failure = raw.id, EngineError(raw.status, c.string_at(raw.error, raw.error_len).decode())
    library.engine_free(address)
    return failure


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
                self._replies.update(dict.fromkeys(reply._ids, reply))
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
                self._deliver()
        except EngineError:
            with self._lock:
                orphans, self._replies = self._replies, {}
            for reply in set(orphans.values()):
                reply._end(EngineError(CHOICES["ERROR"]["cancelled"], "the engine was closed"))

    def _deliver(self) -> None:
        # Completions are taken first: all their text is queued by then.
        outcomes = []
        while address := call("engine_poll_completed", self._engine_handle):
            outcomes.append(_take_outcome(address))
        while (polled := call("engine_poll_piece", self._engine_handle))[1]:
            request_id, address, length, is_reasoning, call_address = polled
            with self._lock:
                reply = self._replies.get(request_id)
            text = take_bytes(address, length).decode()
            tool_call = take_struct(StreamedCall, call_address) if call_address else None
            if reply:  # Ctrl-C can come between a submission and its listing.
                piece = Piece(text, bool(is_reasoning), request_id - reply.id)
                reply._add(CallPiece.of(piece, tool_call) if tool_call else piece)
        for request_id, outcome in outcomes:
            with self._lock:
                reply = self._replies.get(request_id)
                for listed in reply._ids if reply else ():
                    self._replies.pop(listed, None)
            if reply:
                reply._end(outcome)
