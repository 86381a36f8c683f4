"""A `With` function for each setting and a struct for each result. cgo reads the layouts from the header itself."""

import re

from .header import NOTICE, Field, Header, Kind, Struct, choice_type, pascal
from .wording import comment

_NUMBERS = {"float": "float32", "double": "float64"}
_INITIALISMS = re.compile(r"(Id|Cpu|Gpu|Cuda|Vram|Ram|Kv|Eos|Io|Json|Gbnf)(?=[A-Z]|$)")
_SETTING_TYPES = {"EngineOptions": "Option", "EngineRequest": "RequestOption"}


def _exported(name: str) -> str:
    return _INITIALISMS.sub(lambda match: match[0].upper(), name)


def _name(name: str) -> str:
    return _exported(pascal(name))


def _type(field: Field, is_input: bool) -> str:
    item = _NUMBERS.get(field.base, field.base.removesuffix("_t"))
    return {
        Kind.NUMBER: item,
        Kind.FLAG: "bool",
        Kind.CHOICE: _exported(choice_type(field.choice)),
        Kind.TEXT: "string",
        Kind.JSON: "any" if is_input else "json.RawMessage",
        Kind.TEXTS: "...string" if is_input else "[]string",
        Kind.ARRAY: f"[]{item}",
        Kind.BYTES: "[]byte",
        Kind.ADDRESS: "unsafe.Pointer",
        Kind.BIASES: "map[uint32]float32",
        Kind.TABLE: f"[][]{item}",
        Kind.OTHERS: "[]Completion",
    }[field.kind]


def _setting(struct: Struct, field: Field, header: Header) -> list[str]:
    # Go has one namespace for both kinds, and an engine's setting is the default for a request's of the same name.
    of_requests = [other.name for each in header.structs if each.name == "Request" for other in each.fields]
    prefix = "WithDefault" if struct.name == "Options" and field.name in of_requests else "With"
    member, count, name = f"raw.{field.member}", f"raw.{field.count}", prefix + _name(field.name)
    body = {
        Kind.NUMBER: f"set(&{member}, value)",
        Kind.CHOICE: f"set(&{member}, value)",
        Kind.FLAG: f"set(&{member}, flag(value))",
        Kind.TEXT: f"{member}, {count} = in.text(value)",
        Kind.JSON: f"{member}, {count} = in.{'schema' if field.member == 'json_schema' else 'json'}(value)",
        Kind.TEXTS: f"{member}, raw.{field.lens}, {count} = in.texts(value)",
        Kind.ARRAY: f"{member}, {count} = (*C.{field.base})(pin(in, value)), C.uint64_t(len(value))",
        Kind.BYTES: f"{member}, {count} = in.bytes(value)",
        Kind.ADDRESS: f"{member} = value",
        Kind.BIASES: f"{member}, raw.bias_values, {count} = in.biases(value)",
    }[field.kind]
    return [
        "",
        f"// {name} sets {field.member}.",
        *comment(field.doc, "// "),
        f"func {name}(value {_type(field, True)}) {_SETTING_TYPES[struct.c_name]} {{",
        f"\treturn func(raw *C.{struct.c_name}, in *inputs) {{ {body} }}",
        "}",
    ]


def _reading(field: Field) -> str:
    member, count, go_type = f"raw.{field.member}", f"raw.{field.count}", _type(field, False)
    if field.kind in (Kind.TEXT, Kind.JSON):
        text = f"copyText({member}, {count})" if field.count else f"C.GoString({member})"
        return text if field.kind is Kind.TEXT else f"json.RawMessage({text})"
    return {
        Kind.FLAG: f"{member} != 0",
        Kind.TEXTS: f"copyTexts({member}, {count})",
        Kind.ARRAY: f"copyItems[{go_type[2:]}](unsafe.Pointer({member}), {count})",
        Kind.BYTES: f"copyItems[byte](unsafe.Pointer({member}), {count})",
        Kind.TABLE: f"copyRows[{go_type[4:]}](unsafe.Pointer({member}), raw.token_count, {count})",
        Kind.OTHERS: f"readOthers({member})",
    }.get(field.kind, f"{go_type}({member})")


def _result(struct: Struct) -> list[str]:
    name = _exported(struct.name)
    lines = ["", f"// {name} is a copy of {struct.c_name}.", *comment(struct.doc, "// "), f"type {name} struct {{"]
    for field in struct.fields:
        lines += [*comment(field.doc, "\t// "), f"\t{_name(field.name)} {_type(field, False)}"]
    lines += ["}", "", f"func read{name}(raw *C.{struct.c_name}) {name} {{", f"\treturn {name}{{"]
    lines += [f"\t\t{_name(field.name)}: {_reading(field)}," for field in struct.fields]
    return [*lines, "\t}", "}"]


def files(header: Header) -> dict[str, list[str]]:
    lines = [f"// {NOTICE}", "", "package libengine", "", "// #include <libengine.h>", 'import "C"', ""]
    lines += ["import (", '\t"encoding/json"', '\t"unsafe"', ")"]
    for group, constants in header.choices.items():
        name = _exported(choice_type(group))
        lines += ["", f"// {name} is an ENGINE_{group}_ value.", f"type {name} uint32", "", "const ("]
        for constant in constants:
            prefix = "Err" if group == "ERROR" else _name(group)
            lines += comment(constant.doc, "\t// ")
            lines += [f"\t{prefix}{_name(constant.name)} {name} = C.ENGINE_{group}_{constant.name.upper()}"]
        lines += [")", "", f"func (value {name}) String() string {{", "\treturn nameOf(value, map[" + name + "]string{"]
        lines += [f'\t\t{constant.value}: "{constant.name}",' for constant in constants] + ["\t})", "}"]
    for struct in header.public_structs:
        if struct.is_input:
            lines += [line for field in struct.fields for line in _setting(struct, field, header)]
        else:
            lines += _result(struct)
    return {"bindings/go/generated.go": lines}
