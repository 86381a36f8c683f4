"""Loads the library and calls it. ctypes releases the GIL during each call."""

import ctypes as c
import operator
import os
import sys
from pathlib import Path
from typing import Any, cast

from ._generated import ABI_VERSION, CHOICES, FUNCTIONS
from .types import ErrorCode

UNSET = 2**64 - 1
_FILE = {"win32": "engine.dll", "darwin": "libengine.dylib"}.get(sys.platform, "libengine.so")

library = c.CDLL(os.environ.get("LIBENGINE_LIBRARY") or str(Path(__file__).with_name(_FILE)))
if library.engine_abi_version() < ABI_VERSION:
    raise ImportError(f"{library._name} is older than this package, which needs ABI version {ABI_VERSION}")
for _name, (_result, _inputs, _outputs) in FUNCTIONS.items():
    getattr(library, _name).restype = _result
    getattr(library, _name).argtypes = _inputs + [c.POINTER(output) for output in _outputs]


def choice_name(group: str, value: int) -> str:
    """A newer library may give a value that has no name here."""
    return next((name for name, known in CHOICES[group].items() if known == value), str(value))


class EngineError(Exception):
    """A refused call or a failed request. `code` tells its kind, such as "queue_full"."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.code = cast(ErrorCode, choice_name("ERROR", status))

    def __str__(self) -> str:
        return str(self.args[1])


def fitting(name: str, ctype: Any, value: Any) -> Any:
    """ctypes would wrap an integer that is out of range."""
    if ctype in (c.c_uint64, c.c_int64, c.c_uint32, c.c_int32) and ctype(value).value != operator.index(value):
        raise OverflowError(f"{name} cannot be {value}")
    return value


def call(name: str, *inputs: Any) -> Any:
    """Gives the function's one output, or a list of them, or raises its error."""
    _, input_types, output_types = FUNCTIONS[name]
    inputs = tuple(fitting(f"an argument of {name}", *pair) for pair in zip(input_types, inputs, strict=True))
    *outputs, error = (output_type() for output_type in output_types)
    if status := getattr(library, name)(*inputs, *outputs, error):
        message = c.string_at(error).decode()
        library.engine_free(error)
        raise EngineError(status, message)
    return outputs[0].value if len(outputs) == 1 else [output.value for output in outputs]
