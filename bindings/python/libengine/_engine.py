"""Engines."""

import ctypes as c
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Self, Unpack

from ._dispatcher import Dispatcher
from ._generated import EngineOptions
from ._hub import OnDownload, fetching, fetching_models
from ._log import on_log
from ._marshal import choice, encode, filled, items, take_bytes, take_struct, text
from ._native import UNSET, EngineError, call, library
from ._polling import Polled, async_finish, finish
from ._reader import ModelReader, reading
from ._reply import Reply
from ._requester import Requester, raw_request
from ._session import Restoring, Session
from ._time import microseconds
from ._workers import Workers
from .types import Duration, Gpu, Info, Options, Plan, Request, Stats, Tier

OnProgress = Callable[[float], object]


def _options(settings: Mapping[str, Any], workers: Workers | None) -> Any:
    raw = encode(EngineOptions, "engine_options_init", settings)
    raw.workers = workers._handle if workers else 0
    return raw


def _destroy(handle: int, process: int, lent: object) -> None:
    """`lent` is all that the engine may read until then."""
    if os.getpid() != process:  # A forked child has none of the threads that this waits for.
        return
    try:
        call("engine_destroy", handle)
    except EngineError as error:
        if error.code != "busy":
            raise
        # The collector has run inside a callback, where the library refuses to wait.
        threading.Thread(target=_destroy, args=(handle, process, lent)).start()


def version() -> str:
    return c.string_at(library.engine_version()).decode()


def plan(
    *,
    model_reader: ModelReader | None = None,
    workers: Workers | None = None,
    on_download: OnDownload | None = None,
    **options: Unpack[Options],
) -> Plan:
    """What an engine would need, without reading the weights. A model that has a hub name is downloaded first."""
    raw = _options(finish(fetching_models(options, on_download)), workers)
    with reading(model_reader, raw):
        return filled(Plan, "engine_plan", c.byref(raw))


def gpus() -> list[Gpu]:
    """The machine's GPUs. Give one's `device` and `index` as the options `device` and `device_index`."""
    listed: list[Gpu] = []
    while address := call("engine_gpu", len(listed)):
        listed.append(take_struct(Gpu, address))
    return listed


class Engine(Requester):
    """A loaded model, safe from any thread. It steps on a thread of its own, unless `background_duty_percent` is 0."""

    def __init__(
        self,
        *,
        model_reader: ModelReader | None = None,
        workers: Workers | None = None,
        on_progress: OnProgress | None = None,
        on_download: OnDownload | None = None,
        timeout: Duration | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Loads a model. If `model` or `draft_model` is a hub name, it is downloaded first.

        `on_download` takes the place of the progress bar, and `on_progress` gets the share that is loaded.
        """
        finish(self._loading(options, model_reader, workers, on_progress, on_download), timeout)

    @classmethod
    async def async_load(
        cls,
        *,
        model_reader: ModelReader | None = None,
        workers: Workers | None = None,
        on_progress: OnProgress | None = None,
        on_download: OnDownload | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """`Engine(...)`, for asyncio. Cancelling the task ends the download or the load."""
        engine = cls.__new__(cls)
        await async_finish(engine._loading(options, model_reader, workers, on_progress, on_download))
        return engine

    def _loading(
        self,
        options: Options,
        model_reader: ModelReader | None,
        workers: Workers | None,
        on_progress: OnProgress | None,
        on_download: OnDownload | None,
    ) -> Polled[None]:
        if options.get("background_duty_percent") is None:
            options["background_duty_percent"] = 100
        self._steps_itself = bool(options["background_duty_percent"])
        # A misspelled setting is reported before a long download.
        _options({**options, "model_bytes": None}, workers)
        raw = _options((yield from fetching_models(options, on_download)), workers)
        raw.on_log = c.cast(on_log, c.c_void_p)
        with reading(model_reader, raw):
            yield from self._creating(raw, on_progress)
        if raw.model_read_once:
            raw.kept.clear()
        self._dispatcher = Dispatcher(self._handle)
        self._dispatcher.start()

    def _creating(self, raw: Any, on_progress: OnProgress | None) -> Polled[None]:
        self._handle: int = call("engine_create_async", c.byref(raw))
        self._finalizer = weakref.finalize(self, _destroy, self._handle, os.getpid(), raw)
        try:
            is_ready = False
            while not is_ready:
                yield
                loaded, is_ready = call("engine_load_progress", self._handle)
                if on_progress:
                    on_progress(loaded)
        except BaseException:
            self._finalizer()
            raise

    def close(self) -> None:
        """Frees the model and ends its threads. Unfinished requests raise EngineError."""
        self._finalizer()
        if self._dispatcher is not threading.current_thread():
            self._dispatcher.join()

    def submit(self, **request: Unpack[Request]) -> Reply:
        raw = raw_request(request)
        return self._follow("engine_submit", c.byref(raw))

    def _conversation(self, request: Request) -> Session | nullcontext[Session]:
        session_id = request.get("session")
        return nullcontext(Session(self, session_id)) if session_id else self.session()

    def _follow(self, function: str, *inputs: Any) -> Reply:
        """Makes a call that ends with a completion."""
        return self._dispatcher.submit(lambda: Reply(self, call(function, self._handle, *inputs)))

    def step(self, budget_us: int | None = None, *, budget: Duration | None = None) -> int:
        """Works for this long, or for one whole pass, and gives the number of unfinished requests."""
        budget_us = microseconds("budget", budget, budget_us)
        return int(call("engine_step", self._handle, UNSET if budget_us is None else budget_us))

    def flush(self) -> None:
        """Starts every request submitted so far, without waiting for a fuller batch."""
        call("engine_flush", self._handle)

    def pause(self) -> None:
        """Stops computing, and stops the clock that deadlines go by. Every other call still works."""
        call("engine_pause", self._handle)

    def resume(self) -> None:
        call("engine_resume", self._handle)

    def set_threads(self, threads: int) -> None:
        """Changes the CPU threads while requests run, which changes no reply."""
        call("engine_set_threads", self._handle, threads)

    def set_background_duty(self, percent: int) -> None:
        """Changes the share of the time that the engine works on its own thread. With 0 you call `step`."""
        call("engine_set_background_duty", self._handle, percent)
        self._steps_itself = percent != 0

    def stats(self) -> Stats:
        return filled(Stats, "engine_stats", self._handle)

    def info(self) -> Info:
        return take_struct(Info, call("engine_info", self._handle))

    def tokenize(self, string: str, *, add_start: bool = False, parse_special: bool = False) -> list[int]:
        address, count = call("engine_tokenize", self._handle, *text(string), add_start, parse_special)
        return list(memoryview(take_bytes(address, 4 * count)).cast("I"))

    def detokenize(self, tokens: Iterable[int], *, show_special: bool = False) -> str:
        return take_bytes(*call("engine_detokenize", self._handle, *items(c.c_uint32, tokens), show_special)).decode()

    def session(self, **settings: Unpack[Request]) -> Session:
        """Opens a conversation, which keeps its history and its KV between turns. See `Session.configure`."""
        session = Session(self, call("engine_session_create", self._handle))
        try:
            if settings:
                session.configure(**settings)
        except BaseException:
            session.close()
            raise
        return session

    def save_sessions(
        self, sessions: Iterable[Session], path: str | os.PathLike[str] | None = None, *, with_kv: bool = False
    ) -> Reply:
        """Starts to save them together. Without a path, the completion has the bytes as `saved`."""
        ids = items(c.c_uint64, (session.id for session in sessions))
        return self._follow("engine_submit_save", *ids, with_kv, *((None, 0) if path is None else text(path)))

    def restore_sessions(self, saved: bytes | str | os.PathLike[str]) -> Restoring:
        """Starts to open all sessions of a save, from its bytes or its file."""
        if isinstance(saved, bytes):
            return Restoring(self._follow("engine_submit_restore", saved, len(saved)))
        return Restoring(self._follow("engine_submit_restore_file", *text(saved)))

    def restore_session(self, saved: bytes | str | os.PathLike[str]) -> Session:
        """Opens a session from what `Session.save` gave, or from the file that `Session.save_file` wrote."""
        if isinstance(saved, bytes):
            return Session(self, call("engine_session_restore", self._handle, saved, len(saved)))
        return Session(self, call("engine_session_restore_file", self._handle, *text(saved)))

    def load_adapter(self, source: bytes | str | os.PathLike[str], *, on_download: OnDownload | None = None) -> int:
        """Loads a LoRA adapter from a path, or a GGUF file's hub name or bytes. Gives the id for `adapter`."""
        if isinstance(source, str):
            source = finish(fetching(source, on_download))
        if isinstance(source, bytes):
            return int(call("engine_adapter_load_bytes", self._handle, source, len(source)))
        return int(call("engine_adapter_load", self._handle, *text(source)))

    def unload_adapter(self, adapter: int) -> None:
        call("engine_adapter_unload", self._handle, adapter)

    def cached_tokens(self, **request: Unpack[Request]) -> tuple[int, int]:
        """How many of a request's prompt tokens would come from the cache now, and how many it has."""
        cached, total = call("engine_cached_tokens", self._handle, c.byref(raw_request(request)))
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
