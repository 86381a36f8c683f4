"""Gives the library a model from a file object, such as a member of an archive."""

import ctypes as c
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from ._native import UNSET, EngineError

_CALLBACK = c.CFUNCTYPE(c.c_int64, c.c_void_p, c.c_uint64, c.c_void_p, c.c_uint64)


class ModelReader(Protocol):
    """A binary file that holds one GGUF file from its start."""

    def seek(self, offset: int, whence: int = ..., /) -> int: ...

    def read(self, count: int, /) -> bytes: ...


@contextmanager
def reading(file: ModelReader | None, raw: Any) -> Iterator[None]:
    """Makes the options read from any file. An EngineError that leaves the block has the file's error as its cause."""
    causes: list[BaseException] = []

    def read(_user_data: int, offset: int, buffer: int, count: int) -> int:
        assert file is not None
        try:
            file.seek(offset)
            # The file never sees the library's memory, which lasts only for this call.
            data = file.read(count)
            memoryview((c.c_char * count).from_address(buffer)).cast("B")[: len(data)] = data
            return len(data)
        except BaseException as cause:  # noqa: BLE001 (none may reach ctypes, which would print it)
            causes[:] = [cause]
            return -1

    if file is not None:
        if raw.model_byte_count == UNSET:
            raw.model_byte_count = file.seek(0, os.SEEK_END)
        raw.kept.append(callback := _CALLBACK(read))
        # `cast` would tie the callback into a cycle, and so keep the file until the next collection.
        raw.on_read = c.c_void_p.from_address(c.addressof(callback)).value
    try:
        yield
    except EngineError as error:
        if causes:
            raise error from causes[0]
        raise
