"""P/Invoke declarations, the public classes with their conversions, and the .meta files of the Unity package."""

import re
import uuid
from pathlib import Path
from xml.sax.saxutils import escape

from .header import NOTICE, Field, Header, Kind, Struct, Variable, choice_type, pascal
from .wording import Spelling, comment, in_writing_order, reworded

_ROOT = Path(__file__).parents[2]
_PACKAGE = "bindings/csharp/LibEngine"
_TYPES = {
    "uint64_t": "ulong",
    "int64_t": "long",
    "uint32_t": "uint",
    "int32_t": "int",
    "uint8_t": "byte",
    "char": "byte",
}
_LIBRARY_NAME = [
    "#if UNITY_IOS && !UNITY_EDITOR",
    "    // On iOS, Unity links the static library into the app.",
    '    const string Library = "__Internal";',
    "#else",
    '    const string Library = "engine";',
    "#endif",
]


def _raw_type(variable: Variable) -> str:
    return "IntPtr" if variable.base.endswith("Callback") else _item(variable.base) + "*" * variable.stars


def _item(base: str) -> str:
    return _TYPES.get(base, base)


def _parameter(parameter: Variable) -> str:
    if parameter.is_output and not (parameter.stars == 1 and parameter.base.startswith("Engine")):
        return f"out {_raw_type(parameter)[:-1]} @{parameter.name}"
    return f"{_raw_type(parameter)} @{parameter.name}"


def _property(field: Field) -> str:
    """JSON stays text, and so keeps its suffix."""
    return pascal(field.member if field.kind is Kind.JSON else field.name)


_SPELLING = Spelling(
    field=lambda _, field: _property(field),
    choice=lambda group, name: f"{choice_type(group)}.{pascal(name)}",
    functions={
        "engine_info": "Engine.Info",
        "engine_gpu": "Engine.Gpus",
        "engine_unpin": "Engine.Unpin",
        "engine_adapter_load": "Engine.LoadAdapter",
    },
    minus_infinity="float.NegativeInfinity",
)


def _type(field: Field, is_input: bool) -> str:
    item = _item(field.base)
    return {
        Kind.NUMBER: item,
        Kind.FLAG: "bool",
        Kind.CHOICE: choice_type(field.choice),
        Kind.TEXT: "string",
        Kind.JSON: "string",
        Kind.TEXTS: "string[]",
        Kind.ARRAY: f"{item}[]",
        Kind.BYTES: "byte[]",
        Kind.ADDRESS: "IntPtr",
        Kind.BIASES: "IReadOnlyDictionary<uint, float>",
        Kind.TABLE: f"{item}[][]",
        Kind.OTHERS: "Completion[]",
    }[field.kind] + "?" * is_input


def _summary(doc: str, indent: str, header: Header, struct: Struct | None = None) -> list[str]:
    text = re.sub(r"`([^`]*)`", r"<c>\1</c>", escape(reworded(doc, header, _SPELLING, struct)))
    lines = comment(text, f"{indent}/// ")
    return [f"{indent}/// <summary>", *lines, f"{indent}/// </summary>"] if lines else []


def _writing(field: Field) -> str:
    name, item, count = _property(field), _item(field.base), f"out raw.{field.count}"
    value = {
        Kind.NUMBER: f"{name}.Value",
        Kind.FLAG: f"{name}.Value ? 1u : 0u",
        Kind.CHOICE: f"({item}){name}.Value",
        Kind.TEXT: f"pins.Text({name}, {count})",
        Kind.JSON: f"pins.Text({name}, {count})",
        Kind.TEXTS: f"pins.Texts({name}, out raw.{field.lens}, {count})",
        Kind.ARRAY: f"pins.Items({name}, {count})",
        Kind.BYTES: f"pins.Items({name}, {count})",
        Kind.ADDRESS: f"(void*){name}.Value",
        Kind.BIASES: f"pins.Biases({name}, out raw.bias_values, {count})",
    }[field.kind]
    return f"if ({name} != null) raw.{field.member} = {value};"


def _reading(field: Field) -> str:
    member, count = f"raw.{field.member}", f", raw.{field.count}" if field.count else ""
    return {
        Kind.FLAG: f"{member} != 0",
        Kind.CHOICE: f"({choice_type(field.choice)}){member}",
        Kind.TEXT: f"Copy.Text({member}{count})",
        Kind.JSON: f"Copy.Text({member}{count})",
        Kind.TEXTS: f"Copy.Texts({member}{count})",
        Kind.ARRAY: f"Copy.Items({member}{count})",
        Kind.BYTES: f"Copy.Items({member}{count})",
        Kind.TABLE: f"Copy.Rows({member}, raw.token_count{count})",
        Kind.OTHERS: f"Copy.Others({member})",
    }.get(field.kind, member)


def _duration(field: Field, is_input: bool) -> list[str]:
    """A view of a number of microseconds as a TimeSpan."""
    number, span = _property(field), pascal(field.name.replace("_us", ""))
    summary = f'    /// <summary><see cref="{number}"/> as a duration.</summary>'
    if not is_input:
        return [summary, f"    public TimeSpan {span} => Microseconds.ToSpan({number});"]
    return [
        summary,
        f"    public TimeSpan? {span}",
        "    {",
        f"        get => Microseconds.ToSpan({number});",
        f"        set => {number} = Microseconds.From(value, nameof({span}));",
        "    }",
    ]


def _class(struct: Struct, header: Header) -> list[str]:
    lines = ["", *_summary(struct.doc, "", header, struct), f"public sealed unsafe partial class {struct.name}", "{"]
    for field in struct.fields:
        accessors = "{ get; set; }" if struct.is_input else "{ get; }"
        lines += _summary(field.doc, "    ", header, struct)
        lines += [f"    public {_type(field, struct.is_input)} {_property(field)} {accessors}"]
        if "us" in field.name.split("_"):
            lines += _duration(field, struct.is_input)
    if struct.is_input:
        lines += ["", f"    internal void Write(ref {struct.c_name} raw, Pins pins)", "    {"]
        lines += [f"        {_writing(field)}" for field in in_writing_order(struct.fields)]
    else:
        lines += ["", f"    internal {struct.name}(in {struct.c_name} raw)", "    {"]
        lines += [f"        {_property(field)} = {_reading(field)};" for field in struct.fields]
    return [*lines, "    }", "}"]


def _meta_files() -> dict[str, list[str]]:
    """Unity ignores an installed package's file that has none. A GUID comes from the path, so it never changes."""
    metas = {}
    for path in (_ROOT / _PACKAGE).rglob("*"):
        name = path.relative_to(_ROOT / _PACKAGE).as_posix()
        if not re.search(r"\.meta$|~(/|$)|(^|/)\.|^(bin|obj)(/|$)", name):
            guid = uuid.uuid5(uuid.NAMESPACE_URL, f"com.libengine.unity/{name}").hex
            lines = ["fileFormatVersion: 2", f"guid: {guid}"]
            metas[f"{_PACKAGE}/{name}.meta"] = [*lines, "folderAsset: yes"] if path.is_dir() else lines
    return metas


def files(header: Header) -> dict[str, list[str]]:
    body = ["internal static unsafe class Native", "{", *_LIBRARY_NAME]
    body += [f"    public const uint AbiVersion = {header.abi_version};"]
    for function in header.functions:
        parameters = ", ".join(map(_parameter, function.parameters))
        body += ["", "    [DllImport(Library, CallingConvention = CallingConvention.Cdecl, ExactSpelling = true)]"]
        body += [f"    public static extern {_raw_type(function.result)} {function.name}({parameters});"]
    body += ["}"]
    for group, constants in header.choices.items():
        body += ["", f"public enum {choice_type(group)}", "{"]
        for constant in constants:
            body += [*_summary(constant.doc, "    ", header), f"    {pascal(constant.name)} = {constant.value},"]
        body += ["}"]
    for struct in header.structs:
        body += ["", "[StructLayout(LayoutKind.Sequential)]", f"internal unsafe struct {struct.c_name}", "{"]
        body += [f"    public {_raw_type(member)} {member.name};" for member in struct.members] + ["}"]
        if struct in header.public_structs:
            body += _class(struct, header)
    opening = [
        f"// {NOTICE}",
        "#nullable enable",
        "using System;",
        "using System.Collections.Generic;",
        "using System.Runtime.InteropServices;",
        "",
    ]
    # Unity's C# 9 has no file-scoped namespaces.
    lines = [*opening, "namespace LibEngine", "{", *(line and f"    {line}" for line in body), "}"]
    return {f"{_PACKAGE}/Generated.cs": lines, **_meta_files()}
