"""Conversations."""

import ctypes as c
import os
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Unpack

from ._generated import CHOICES
from ._marshal import choice, filled, json_text, take_bytes, take_struct, text
from ._native import EngineError, call
from ._reply import Reply
from ._requester import Requester, raw_request
from .chat import ChatMessage
from .types import Completion, Duration, Message, Request, Role, SessionInfo, SessionStatus

if TYPE_CHECKING:
    from ._engine import Engine


class Session(Requester):
    """A conversation. Each request is its next turn, so send only what is new."""

    def __init__(self, engine: "Engine", session_id: int) -> None:
        self.id = session_id
        self._engine = engine
        self._is_open = True

    def submit(self, **request: Unpack[Request]) -> Reply:
        request["session"] = self.id
        return self._engine.submit(**request)

    def _conversation(self, request: Request) -> "nullcontext[Session]":
        return nullcontext(self)

    def configure(self, **settings: Unpack[Request]) -> None:
        """Sets the tools and settings that turns take unless they give their own, and any system or state message."""
        self._call("engine_session_configure", c.byref(raw_request(settings)))

    def interrupt(self, shown: str) -> None:
        """Keeps the latest turn with this as its reply, and cancels the turn if it still runs."""
        self._call("engine_session_interrupt", *text(shown))

    def set_system_message(self, message: str) -> None:
        self._call("engine_session_set_system_message", *text(message))

    def set_state_message(self, message: str) -> None:
        """Sets what the model is told at the end of each later prompt, such as the time of day."""
        self._call("engine_session_set_state_message", *text(message))

    def add_message(self, role: Role, message: str) -> None:
        """Adds a scripted line, something overheard or a call's result, with no reply."""
        self._call("engine_session_add_message", choice("role", "ROLE", role), *text(message))

    def answer_open_calls(self, result: str) -> None:
        """Gives this result to each of the last reply's calls that has none, if there are any."""
        self._call("engine_session_answer_open_calls", *text(result))

    def message(self, index: int) -> Message:
        """Index 0 is the first, which is any system message, and -1 the last."""
        return take_struct(Message, self._call("engine_session_message", index))

    def edit_message(self, index: int, message: str) -> None:
        self._call("engine_session_edit_message", index, *text(message))

    def remove_messages(self, first: int, count: int = 1) -> None:
        self._call("engine_session_remove_messages", first, count)

    def set_messages(self, messages: Sequence[ChatMessage] | str) -> None:
        """Replaces the history with a list such as `info().messages`."""
        self._call("engine_session_set_messages", *json_text(messages))

    def status(self) -> SessionStatus:
        return filled(SessionStatus, "engine_session_status", self._engine._handle, self.id)

    def info(self) -> SessionInfo:
        return take_struct(SessionInfo, self._call("engine_session_info"))

    def fork(self) -> "Session":
        return Session(self._engine, self._call("engine_session_fork"))

    def rewind(self, turns: int) -> None:
        """Keeps only the first so many turns."""
        self._call("engine_session_rewind", turns)

    def save(self, *, with_kv: bool = False) -> bytes:
        return take_bytes(*self._call("engine_session_save", with_kv))

    def save_file(self, path: str | os.PathLike[str], *, with_kv: bool = False) -> None:
        self._call("engine_session_save_file", with_kv, *text(path))

    def close(self) -> None:
        if self._is_open and self._engine._finalizer.alive:
            self._call("engine_session_close")
        self._is_open = False

    def _call(self, function: str, *inputs: Any) -> Any:
        return call(function, self._engine._handle, self.id, *inputs)


class Restoring:
    """A restore under way. `result()` or `await` gives its sessions, in the order that they were saved in."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._sessions: list[Session] = []

    def done(self) -> bool:
        return self._reply.done()

    def cancel(self) -> None:
        self._reply.cancel()

    def result(self, timeout: Duration | None = None) -> list[Session]:
        return self._adopt(self._reply.result(timeout))

    def __await__(self) -> Generator[Any, None, list[Session]]:
        return self._adopt((yield from self._reply.__await__()))

    def _adopt(self, completion: Completion) -> list[Session]:
        if completion.finish != "done":
            raise EngineError(CHOICES["ERROR"]["cancelled"], "the restore was cancelled")
        self._sessions = self._sessions or [Session(self._reply._engine, each) for each in completion.sessions]
        return self._sessions
