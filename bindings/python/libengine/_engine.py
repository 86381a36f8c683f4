"""Engines and sessions."""

import ctypes as c
import logging
import os
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, Unpack

from ._dispatcher import Dispatcher
from ._generated import CHOICES, EngineOptions, EngineRequest
from ._marshal import choice, encode, filled, items, take_bytes, take_struct, text
from ._native import UNSET, call, library
from ._reply import Reply
from .types import Completion, Info, Options, Plan, Request, SessionInfo, Stats, Tier

_LOAD_POLL_SECONDS = 0.005
_logger = logging.getLogger("libengine")
_logger.addHandler(logging.NullHandler())


@c.CFUNCTYPE(None, c.c_void_p, c.c_uint32, c.c_void_p, c.c_uint64)
def _log(_user_data: int, level: int, message: int, length: int) -> None:
    severity = logging.WARNING if level == CHOICES["LOG"]["warning"] else logging.INFO
    _logger.log(severity, c.string_at(message, length).decode())


def _options(settings: Mapping[str, Any]) -> Any:
    return encode(EngineOptions, "engine_options_init", settings)


def _request(settings: Mapping[str, Any]) -> Any:
    return encode(EngineRequest, "engine_request_init", settings)


def _destroy(handle: int, process: int, _model_bytes: object) -> None:
    if os.getpid() == process:  # A forked child has none of the threads that this waits for.
        call("engine_destroy", handle)


def version() -> str:
    return c.string_at(library.engine_version()).decode()


def plan(**options: Unpack[Options]) -> Plan:
    """What an engine would need, without reading the weights."""
    return filled(Plan, "engine_plan", c.byref(_options(options)))


class _Requester(ABC):
    @abstractmethod
    def submit(self, **request: Unpack[Request]) -> Reply:
        """Queues a request and returns at once."""

    def generate(self, **request: Unpack[Request]) -> Completion:
        """Runs a request to its end."""
        return self.submit(**request).result()

    def stream(self, **request: Unpack[Request]) -> Reply:
        """Queues a request whose text comes piece by piece."""
        request["stream"] = True
        return self.submit(**request)

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Engine(_Requester):
    """A loaded model, safe from any thread. It steps on a thread of its own, unless `background_duty_percent` is 0."""

    def __init__(self, *, on_progress: Callable[[float], object] | None = None, **options: Unpack[Options]) -> None:
        if options.get("background_duty_percent") is None:
            options["background_duty_percent"] = 100
        self._steps_itself = bool(options["background_duty_percent"])
        raw = _options(options)
        raw.on_log = c.cast(_log, c.c_void_p)
        self._handle: int = call("engine_create_async", c.byref(raw))
        self._finalizer = weakref.finalize(self, _destroy, self._handle, os.getpid(), raw)
        try:
            is_ready = False
            while not is_ready:
                time.sleep(_LOAD_POLL_SECONDS)
                loaded, is_ready = call("engine_load_progress", self._handle)
                if on_progress:
                    on_progress(loaded)
        except BaseException:
            self._finalizer()
            raise
        self._dispatcher = Dispatcher(self._handle)
        self._dispatcher.start()

    def close(self) -> None:
        """Frees the model and ends its threads. Unfinished requests raise EngineError."""
        self._finalizer()
        self._dispatcher.join()

    def submit(self, **request: Unpack[Request]) -> Reply:
        raw = _request(request)
        return self._dispatcher.submit(lambda: Reply(self, call("engine_submit", self._handle, c.byref(raw)), raw.n))

    def step(self, budget_us: int | None = None) -> int:
        """Works for this long, or for one whole pass, and gives the number of unfinished requests."""
        return int(call("engine_step", self._handle, UNSET if budget_us is None else budget_us))

    def flush(self) -> None:
        """Starts every request submitted so far, without waiting for a fuller batch."""
        call("engine_flush", self._handle)

    def stats(self) -> Stats:
        return filled(Stats, "engine_stats", self._handle)

    def info(self) -> Info:
        return take_struct(Info, call("engine_info", self._handle))

    def tokenize(self, string: str, *, add_start: bool = False, parse_special: bool = False) -> list[int]:
        address, count = call("engine_tokenize", self._handle, *text(string), add_start, parse_special)
        return list(memoryview(take_bytes(address, 4 * count)).cast("I"))

    def detokenize(self, tokens: Iterable[int], *, show_special: bool = False) -> str:
        return take_bytes(*call("engine_detokenize", self._handle, *items(c.c_uint32, tokens), show_special)).decode()

    def session(self) -> "Session":
        """Opens a conversation, which keeps its history and its KV between turns."""
        return Session(self, call("engine_session_create", self._handle))

    def restore_session(self, saved: bytes | str | os.PathLike[str]) -> "Session":
        """Opens a session from what `Session.save` gave, or from the file that `Session.save_file` wrote."""
        if isinstance(saved, bytes):
            return Session(self, call("engine_session_restore", self._handle, saved, len(saved)))
        return Session(self, call("engine_session_restore_file", self._handle, *text(saved)))

    def load_adapter(self, source: bytes | str | os.PathLike[str]) -> int:
        """Loads a LoRA adapter from a path or a GGUF file's bytes, and gives the id for a request's `adapter`."""
        if isinstance(source, bytes):
            return int(call("engine_adapter_load_bytes", self._handle, source, len(source)))
        return int(call("engine_adapter_load", self._handle, *text(source)))

    def unload_adapter(self, adapter: int) -> None:
        call("engine_adapter_unload", self._handle, adapter)

    def cached_tokens(self, **request: Unpack[Request]) -> tuple[int, int]:
        """How many of a request's prompt tokens would come from the cache now, and how many it has."""
        cached, total = call("engine_cached_tokens", self._handle, c.byref(_request(request)))
        return cached, total

    def unpin(self, request_id: int) -> None:
        call("engine_unpin", self._handle, request_id)

    def clear_cache(self) -> None:
        call("engine_clear_cache", self._handle)

    def set_budget(self, *, vram_bytes: int = UNSET, ram_bytes: int = UNSET) -> None:
        """Changes the memory budgets while requests run."""
        call("engine_set_budget", self._handle, vram_bytes, ram_bytes)

    def set_layer_priority(self, first_layer: int, layer_count: int, priority: int) -> None:
        call("engine_set_layer_priority", self._handle, first_layer, layer_count, priority)

    def evict_layers(self, first_layer: int, layer_count: int, tier: Tier) -> None:
        call("engine_evict_layers", self._handle, first_layer, layer_count, choice("tier", "TIER", tier))

    def start_trace(self) -> None:
        call("engine_trace_start", self._handle)

    def stop_trace(self) -> str:
        """Gives the record as JSON that Perfetto opens."""
        return take_bytes(*call("engine_trace_stop", self._handle)).decode()


class Session(_Requester):
    """A conversation. Each request is its next turn, so send only what is new."""

    def __init__(self, engine: Engine, session_id: int) -> None:
        self.id = session_id
        self._engine = engine
        self._is_open = True

    def submit(self, **request: Unpack[Request]) -> Reply:
        request["session"] = self.id
        return self._engine.submit(**request)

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
