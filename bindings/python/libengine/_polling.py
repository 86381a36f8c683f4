"""Runs work that is written once, as a generator that yields whenever it has to wait, on a thread or in a task."""

import asyncio
import time
from collections.abc import Generator
from contextlib import closing
from typing import TypeVar

from ._closable import close_on_thread
from ._time import Timer
from .types import Duration

T = TypeVar("T")
# Closing the generator cancels the work.
Polled = Generator[None, None, T]

_INTERVAL_SECONDS = 0.005


def finish(work: Polled[T], timeout: Duration | None = None) -> T:
    timer = Timer(timeout)
    with closing(work):
        while True:
            try:
                next(work)
            except StopIteration as end:
                result: T = end.value
                return result
            timer.check()
            time.sleep(_INTERVAL_SECONDS)


async def async_finish(work: Polled[None]) -> None:
    try:
        for _ in work:
            await asyncio.sleep(_INTERVAL_SECONDS)
    except asyncio.CancelledError:
        await close_on_thread(work.close)
        raise
