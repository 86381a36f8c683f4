"""The thread that hands an engine's events to their replies."""

import ctypes as c
import threading

from ._generated import CHOICES, EngineCompletion
from ._marshal import take_bytes, take_struct
from ._native import UNSET, EngineError, call, library
from ._reply import Piece, Reply
from .types import Completion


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
        self.lock = threading.Lock()
        self.replies: dict[int, Reply] = {}

    def run(self) -> None:
        try:
            while True:
                call("engine_wait", self._engine_handle, UNSET)
                self._deliver()
        except EngineError:
            with self.lock:
                orphans, self.replies = self.replies, {}
            for reply in orphans.values():
                reply._end(EngineError(CHOICES["ERROR"]["cancelled"], "the engine was closed"))

    def _deliver(self) -> None:
        # Completions are taken first: all their text is queued by then.
        outcomes = []
        while address := call("engine_poll_completed", self._engine_handle):
            outcomes.append(_take_outcome(address))
        while (polled := call("engine_poll_text", self._engine_handle))[1]:
            request_id, address, length, is_reasoning = polled
            with self.lock:
                reply = self.replies.get(request_id)
            piece = Piece(take_bytes(address, length).decode(), bool(is_reasoning))
            if reply:  # Ctrl-C can come between a submission and its listing.
                reply._add(piece)
        for request_id, outcome in outcomes:
            with self.lock:
                reply = self.replies.pop(request_id, None)
            if reply:
                reply._end(outcome)
