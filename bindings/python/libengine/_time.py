"""Durations as Python gives them, and the time that a call has left."""

import math
import threading
import time
from datetime import timedelta
from numbers import Real

from ._native import UNSET
from .types import Duration


def _seconds(name: str, duration: Duration) -> float:
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    if not isinstance(duration, Real):
        raise TypeError(f"{name} is {duration!r}; give seconds or a timedelta")
    if math.isnan(duration):
        raise ValueError(f"{name} is not a number")
    return float(duration)


def microseconds(name: str, duration: Duration | None, given_us: int | None) -> int | None:
    """A setting that may be given as a duration under `name`, or as a number under `name`_us."""
    if duration is None:
        return given_us
    if given_us is not None:
        raise TypeError(f"give {name} or {name}_us, not both")
    seconds = _seconds(name, duration)
    if seconds < 0:
        raise ValueError(f"{name} is {duration!r}; it cannot be negative")
    return round(min(seconds * 1e6, UNSET))


class Timer:
    """Counts a `timeout` down from now. With None it never runs out."""

    def __init__(self, timeout: Duration | None) -> None:
        self._seconds = math.inf if timeout is None else _seconds("timeout", timeout)
        self._end = time.monotonic() + self._seconds

    def left(self) -> float | None:
        """In the form that `threading` takes."""
        seconds = max(self._end - time.monotonic(), 0)
        return seconds if seconds < threading.TIMEOUT_MAX else None

    def error(self) -> TimeoutError:
        return TimeoutError(f"the timeout of {self._seconds:g} s has run out")

    def check(self) -> None:
        if self.left() == 0:
            raise self.error()
