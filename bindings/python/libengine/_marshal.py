"""Converts between Python's values and the C structs, by the generated tables."""

import array
import ctypes as c
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from . import _generated, types
from ._generated import CHOICES, DURATIONS, FIELDS
from ._native import call, choice_name, fitting, library
from ._time import microseconds

T = TypeVar("T")


def text(value: str | os.PathLike[str]) -> tuple[bytes, int]:
    encoded = str.encode(os.fspath(value))
    return encoded, len(encoded)


def _schema(value: Any) -> Any:
    """The JSON Schema of a pydantic model's class. Any other value stays as it is."""
    return value.model_json_schema() if isinstance(value, type) and hasattr(value, "model_json_schema") else value


def _tool(tool: Any) -> Any:
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or "parameters" not in function:
        return tool
    return {**tool, "function": {**function, "parameters": _schema(function["parameters"])}}


def json_text(value: Any) -> tuple[bytes, int]:
    """A string is taken to be JSON already."""
    return text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def items(item_type: Any, values: Iterable[Any]) -> tuple[Any, int]:
    checked = array.array(item_type._type_, iter(values))
    return (item_type * len(checked)).from_buffer(checked), len(checked)


def choice(name: str, group: str, value: str) -> int:
    if value not in CHOICES[group]:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(CHOICES[group])}")
    return CHOICES[group][value]


def _write(raw: Any, name: str, value: Any) -> None:
    kind, member, count, detail = FIELDS[type(raw)][name]
    if name == "json_schema":
        value = _schema(value)
    elif name == "tools" and isinstance(value, list | tuple):
        value = [_tool(tool) for tool in value]
    if kind == "choice":
        setattr(raw, member, choice(name, detail, value))
        return
    if not count:
        setattr(raw, member, fitting(name, dict(raw._fields_)[member], value))
        return
    if kind == "array":
        data, length = items(detail, value)
    elif kind == "texts":
        strings = [str.encode(string) for string in ([value] if isinstance(value, str) else value)]
        lens, length = items(c.c_uint64, map(len, strings))
        data = (c.c_char_p * length)(*strings)
        raw.kept.append(lens)
        setattr(raw, detail, c.addressof(lens))
    elif kind == "biases":
        data, length = items(c.c_uint32, value)
        raw.kept.append(biases := items(c.c_float, (value[token] for token in data))[0])
        raw.bias_values = c.addressof(biases)
    elif kind == "bytes":
        data = value if isinstance(value, bytes) else memoryview(value).tobytes()
        length = len(data)
    else:
        data, length = json_text(value) if kind == "json" else text(value)
    raw.kept.append(data)
    setattr(raw, member, c.cast(data, c.c_void_p).value)
    setattr(raw, count, length)


def encode(struct: Any, init: str, settings: Mapping[str, Any]) -> Any:
    """A struct with the library's defaults and these settings. It keeps all that it points to alive."""
    raw = struct()
    raw.kept = []
    call(init, c.byref(raw), c.sizeof(raw))
    settings = dict(settings)
    for name in DURATIONS[struct]:
        settings[f"{name}_us"] = microseconds(name, settings.pop(name, None), settings.get(f"{name}_us"))
    if unknown := settings.keys() - FIELDS[struct].keys():
        raise TypeError(f"{min(unknown)!r} is not one of the settings in libengine.{struct.__name__[6:]}")
    for name in FIELDS[struct]:
        if settings.get(name) is not None:
            try:
                _write(raw, name, settings[name])
            except TypeError as cause:
                raise TypeError(f"{name}: {cause}") from None
    return raw


def _read(raw: Any, kind: str, member: str, count: str, detail: Any) -> Any:
    value = getattr(raw, member)
    if kind == "number":
        return value
    if kind == "flag":
        return bool(value)
    if kind == "choice":
        return choice_name(detail, value)
    if kind == "array":
        return (detail * getattr(raw, count)).from_address(value)[:]
    if kind == "bytes":
        return bytes((c.c_char * getattr(raw, count)).from_address(value))
    if kind == "table":
        rows = (detail * getattr(raw, count) * raw.token_count).from_address(value)
        return [row[:] for row in rows if row]
    if kind == "texts":
        return [string.decode() for string in (c.c_char_p * getattr(raw, count)).from_address(value)]
    if kind == "others":
        others = []
        while value:
            other = type(raw).from_buffer_copy(type(raw).from_address(value))
            value, other.next = other.next, None
            others.append(decode(other))
        return others
    string = c.string_at(value, getattr(raw, count) if count else -1).decode()
    return json.loads(string) if kind == "json" else string


def decode(raw: Any) -> Any:
    result_type = getattr(types, type(raw).__name__.removeprefix("Engine"))
    return result_type(**{name: _read(raw, *field) for name, field in FIELDS[type(raw)].items()})


def filled(result_type: type[T], function: str, *inputs: Any) -> T:
    """Calls a function that fills the caller's struct."""
    struct = getattr(_generated, f"Engine{result_type.__name__}")
    raw = struct(size=c.sizeof(struct))
    call(function, *inputs, c.byref(raw))
    result: T = decode(raw)
    return result


def take_struct(result_type: type[T], address: int) -> T:
    try:
        result: T = decode(getattr(_generated, f"Engine{result_type.__name__}").from_address(address))
        return result
    finally:
        library.engine_free(address)


def take_bytes(address: int, count: int) -> bytes:
    try:
        return bytes((c.c_char * count).from_address(address))
    finally:
        library.engine_free(address)
