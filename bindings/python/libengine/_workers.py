"""Threads that engines share."""

import ctypes as c
import weakref
from collections.abc import Iterable

from ._closable import Closable
from ._marshal import choice, items
from ._native import UNSET, call
from .types import WorkerPriority


class Workers(Closable):
    """Threads for several engines to compute on: give it to each as `workers`.

    `threads` counts the thread that steps. `cpus` lists the logical processors that they may run on.
    """

    def __init__(
        self, *, threads: int | None = None, cpus: Iterable[int] = (), priority: WorkerPriority = "normal"
    ) -> None:
        level = choice("priority", "WORKER_PRIORITY", priority)
        count = UNSET if threads is None else threads
        self._handle: int = call("engine_workers_create", count, *items(c.c_uint32, cpus), level)
        self._finalizer = weakref.finalize(self, call, "engine_workers_destroy", self._handle)

    def close(self) -> None:
        """Engines that use the workers go on, and the threads end with the last of them."""
        self._finalizer()
