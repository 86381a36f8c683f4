"""ctypes declarations with tables for `_marshal.py`, and the public types."""

from .header import NOTICE, Field, Header, Kind, Struct, Variable, choice_type
from .wording import Spelling, comment, in_writing_order, reworded

_SPELLING = Spelling(
    field=lambda _struct, field: field.name,
    choice=lambda _group, name: f'"{name}"',
    functions={
        "engine_info": "Engine.info",
        "engine_gpu": "gpus",
        "engine_unpin": "Engine.unpin",
        "engine_adapter_load": "Engine.load_adapter",
    },
    minus_infinity="-math.inf",
)
# The types of JSON fields, from chat.py. A setting may also be JSON text. Fields that are not listed are `Any`.
_JSON_SETTINGS = {
    "messages": "Sequence[ChatMessage] | Mapping[str, Any] | str",
    "tools": "Sequence[ToolDefinition] | str",
    "json_schema": "JsonSchema | str",
}
_JSON_RESULTS = {"messages": "list[ChatMessage]", "tool_calls": "list[ToolCall]"}
# The settings that name a model.
_MODELS = ("model", "draft_model")


def _ctype(variable: Variable) -> str:
    if variable.stars or variable.base.endswith("Callback"):
        return "c.c_void_p"
    return "None" if variable.base == "void" else _item(variable.base)


def _item(base: str) -> str:
    return f"c.c_{base.removesuffix('_t')}"


def _annotation(field: Field, is_input: bool) -> str:
    item = {"float": "float", "double": "float"}.get(field.base, "int")
    return {
        Kind.NUMBER: item,
        Kind.FLAG: "bool",
        Kind.CHOICE: choice_type(field.choice),
        Kind.TEXT: "str | PathLike[str]" if field.name in _MODELS else "str",
        Kind.JSON: (_JSON_SETTINGS if is_input else _JSON_RESULTS).get(field.name, "Any"),
        Kind.TEXTS: "str | Sequence[str]" if is_input else "list[str]",
        Kind.ARRAY: f"Sequence[{item}]" if is_input else f"list[{item}]",
        Kind.BYTES: "bytes",
        Kind.ADDRESS: "int",
        Kind.BIASES: "Mapping[int, float]",
        Kind.TABLE: f"list[list[{item}]]",
        Kind.OTHERS: 'list["Completion"]',
    }[field.kind]


def _durations(struct: Struct) -> list[str]:
    """The fields in microseconds, without their `_us`."""
    return [field.name.removesuffix("_us") for field in struct.fields if field.name.endswith("_us")]


def _raw(header: Header) -> list[str]:
    lines = ["import ctypes as c", "from typing import Any", "", f"ABI_VERSION = {header.abi_version}", "CHOICES = {"]
    lines += [f"    {group!r}: { ({c.name: int(c.value) for c in items}) }," for group, items in header.choices.items()]
    lines += ["}"]
    for struct in header.structs:
        lines += ["", "", f"class {struct.c_name}(c.Structure):", "    _fields_ = ("]
        lines += [f"        ({member.name!r}, {_ctype(member)})," for member in struct.members] + ["    )"]
    lines += ["", "", "# Name: kind, member, the member with its length, and its choices, item type or lengths."]
    lines += ["FIELDS: dict[type, dict[str, tuple[str, str, str, Any]]] = {"]
    for struct in header.structs:
        lines += [f"    {struct.c_name}: {{"]
        for field in in_writing_order(struct.fields):
            detail = _item(field.base) if field.kind in (Kind.ARRAY, Kind.TABLE) else repr(field.choice or field.lens)
            row = f"{field.kind.name.lower()!r}, {field.member!r}, {field.count!r}, {detail}"
            lines += [f"        {field.name!r}: ({row}),"]
        lines += ["    },"]
    lines += ["}", "", "# The settings that are also given in microseconds, with `_us` after the name."]
    lines += ["DURATIONS: dict[type, list[str]] = {"]
    lines += [f"    {struct.c_name}: {_durations(struct)}," for struct in header.structs if struct.is_input]
    lines += ["}", "", "# Name: result, inputs, and the outputs that `call` returns."]
    lines += ["FUNCTIONS: dict[str, tuple[Any, list[Any], list[Any]]] = {"]
    for function in header.functions:
        inputs, outputs = [], []
        for parameter in function.parameters:
            if not parameter.is_output or (parameter.stars == 1 and parameter.base.startswith("Engine")):
                inputs.append(_ctype(parameter))
            else:
                outputs.append("c.c_void_p" if parameter.stars == 2 else _item(parameter.base))
        lines += [f"    {function.name!r}: ({_ctype(function.result)}, [{', '.join(inputs)}], [{', '.join(outputs)}]),"]
    return [*lines, "}"]


def _field(field: Field, struct: Struct, header: Header) -> list[str]:
    doc = reworded(field.doc, header, _SPELLING, struct)
    if struct.is_input and field.name in _MODELS:
        doc += " A string that is not a path here is a hub name, and the model is downloaded."
    optional = " | None" if struct.is_input else ""
    return [*comment(doc, "    # "), f"    {field.name}: {_annotation(field, struct.is_input)}{optional}"]


def _duration(name: str, struct: Struct) -> list[str]:
    if struct.is_input:
        return [f"    # `{name}_us`, in seconds or as a timedelta.", f"    {name}: Duration | None"]
    getter = [f"    def {name}_time(self) -> timedelta:", f"        return timedelta(microseconds=self.{name}_us)"]
    return ["", "    @property", *getter]


def _class(struct: Struct, header: Header) -> list[str]:
    lines = comment(reworded(struct.doc, header, _SPELLING, struct), "# ")
    if struct.is_input:
        lines += [f"class {struct.name}(TypedDict, total=False):"]
    else:
        lines += ["@dataclass(frozen=True)", f"class {struct.name}:"]
    for field in struct.fields:
        lines += _field(field, struct, header)
    for name in _durations(struct):
        lines += _duration(name, struct)
    return lines


def _types(header: Header) -> list[str]:
    lines = [
        "from collections.abc import Mapping, Sequence",
        "from dataclasses import dataclass",
        "from datetime import timedelta",
        "from os import PathLike",
        "from typing import Any, Literal, TypedDict",
        "",
        "from .chat import ChatMessage, JsonSchema, ToolCall, ToolDefinition",
        "",
        "# A number is seconds.",
        "Duration = float | timedelta",
    ]
    lines += [f"{choice_type(group)} = Literal{[c.name for c in items]}" for group, items in header.choices.items()]
    for struct in header.public_structs:
        lines += ["", "", *_class(struct, header)]
    return lines


def files(header: Header) -> dict[str, list[str]]:
    opening = [f"# {NOTICE}", "# fmt: off"]
    return {
        "bindings/python/libengine/_generated.py": opening + _raw(header),
        "bindings/python/libengine/types.py": opening + _types(header),
    }
