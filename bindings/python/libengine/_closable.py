"""`with` and `async with`, for all that has a `close`."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self


async def close_on_thread(close: Callable[[], None]) -> None:
    """Closing can wait for a pass, which must not hold up the event loop. Cancelling the task does not skip it."""
    await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, close))


class Closable(ABC):
    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await close_on_thread(self.close)
