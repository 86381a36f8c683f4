"""A `With` function for each setting and a struct for each result. cgo reads the layouts from the header itself."""

import re

from .header import NOTICE, Field, Header, Kind, Struct, choice_type, pascal
from .wording import Spelling, comment, reworded

_NUMBERS = {"float": "float32", "double": "float64"}
_INITIALISMS = re.compile(r"(Id|Cpu|Gpu|Cuda|Vram|Ram|Kv|Eos|Io|Json|Gbnf)(?=[A-Z]|$)")
_SETTING_TYPES = {"EngineOptions": "Option", "EngineRequest": "RequestOption"}
_MICROSECONDS = re.compile(r"_us(?=_|$)")
_FUNCTIONS = {
    "engine_info": "Info",
    "engine_gpu": "GPUs",
    "engine_unpin": "Unpin",
    "engine_adapter_load": "LoadAdapter",
}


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


def _field_name(struct: Struct, field: Field, header: Header) -> str:
    if not struct.is_input:
        return _name(field.name)
    # Go has one namespace for both kinds, and an engine's setting is the default for a request's of the same name.
    of_requests = [other.name for each in header.structs if each.name == "Request" for other in each.fields]
    prefix = "WithDefault" if struct.name == "Options" and field.name in of_requests else "With"
    return prefix + _name(field.name)


def _constant_name(group: str, name: str) -> str:
    return ("Err" if group == "ERROR" else _name(group)) + _name(name)


def _comment(doc: str, prefix: str, header: Header, struct: Struct | None = None) -> list[str]:
    spelling = Spelling(lambda owner, field: _field_name(owner, field, header), _constant_name, _FUNCTIONS, "-Inf")
    # Go's comments write names without quotes.
    return comment(re.sub(r"`(-?\w+)`", r"\1", reworded(doc, header, spelling, struct)), prefix)


def _setting(struct: Struct, field: Field, header: Header) -> list[str]:
    member, count, name = f"raw.{field.member}", f"raw.{field.count}", _field_name(struct, field, header)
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
    option, owner = _SETTING_TYPES[struct.c_name], "an engine" if struct.name == "Options" else "a request"
    doc = _comment(field.doc, "// ", header, struct)
    lines = [
        "",
        f"// {name} is a setting of {owner}.",
        *doc,
        f"func {name}(value {_type(field, True)}) {option} {{",
        f"\treturn func(raw *C.{struct.c_name}, in *inputs) {{ {body} }}",
        "}",
    ]
    if _MICROSECONDS.search(field.name):
        timed = name.removesuffix("Us")
        lines += ["", f"// {timed} is {name} for a duration. A negative one counts as 0.", *doc]
        lines += [f"func {timed}(value time.Duration) {option} {{ return {name}(uint64(microseconds(value))) }}"]
    return lines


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


def _duration_method(owner: str, field: Field) -> list[str]:
    name, number = _name(_MICROSECONDS.sub("_time", field.name)), _name(field.name)
    return [
        "",
        f"// {name} is {number} as a duration.",
        f"func (result {owner}) {name}() time.Duration {{ return duration(result.{number}) }}",
    ]


def _result(struct: Struct, header: Header) -> list[str]:
    name = _exported(struct.name)
    lines = ["", f"// {name} is a copy of a result.", *_comment(struct.doc, "// ", header, struct)]
    lines += [f"type {name} struct {{"]
    for field in struct.fields:
        lines += [*_comment(field.doc, "\t// ", header, struct), f"\t{_name(field.name)} {_type(field, False)}"]
    lines += ["}", "", f"func read{name}(raw *C.{struct.c_name}) {name} {{", f"\treturn {name}{{"]
    lines += [f"\t\t{_name(field.name)}: {_reading(field)}," for field in struct.fields]
    lines += ["\t}", "}"]
    for field in struct.fields:
        if _MICROSECONDS.search(field.name):
            lines += _duration_method(name, field)
    return lines


def files(header: Header) -> dict[str, list[str]]:
    lines = [f"// {NOTICE}", "", "package libengine", "", "// #include <libengine.h>", 'import "C"', ""]
    lines += ["import (", '\t"encoding/json"', '\t"time"', '\t"unsafe"', ")"]
    for group, constants in header.choices.items():
        name = _exported(choice_type(group))
        lines += ["", f"// {name} is one of the constants below.", f"type {name} uint32", "", "const ("]
        for constant in constants:
            lines += _comment(constant.doc, "\t// ", header)
            lines += [f"\t{_constant_name(group, constant.name)} {name} = C.ENGINE_{group}_{constant.name.upper()}"]
        lines += [")", "", f"func (value {name}) String() string {{", "\treturn nameOf(value, map[" + name + "]string{"]
        lines += [f'\t\t{constant.value}: "{constant.name}",' for constant in constants] + ["\t})", "}"]
    for struct in header.public_structs:
        if struct.is_input:
            lines += [line for field in struct.fields for line in _setting(struct, field, header)]
        else:
            lines += _result(struct, header)
    return {"bindings/go/generated.go": lines}
