"""P/Invoke declarations, and the public classes with their conversions."""

from xml.sax.saxutils import escape

from .header import NOTICE, Field, Header, Kind, Struct, Variable, choice_type, pascal
from .wording import comment, in_writing_order

_TYPES = {
    "uint64_t": "ulong",
    "int64_t": "long",
    "uint32_t": "uint",
    "int32_t": "int",
    "uint8_t": "byte",
    "char": "byte",
}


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


def _summary(doc: str, indent: str) -> list[str]:
    lines = comment(escape(doc), f"{indent}/// ")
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


def _class(struct: Struct) -> list[str]:
    lines = ["", *_summary(struct.doc, ""), f"public sealed unsafe partial class {struct.name}", "{"]
    for field in struct.fields:
        accessors = "{ get; set; }" if struct.is_input else "{ get; }"
        lines += _summary(field.doc, "    ")
        lines += [f"    public {_type(field, struct.is_input)} {_property(field)} {accessors}"]
    if struct.is_input:
        lines += ["", f"    internal void Write(ref {struct.c_name} raw, Pins pins)", "    {"]
        lines += [f"        {_writing(field)}" for field in in_writing_order(struct.fields)]
    else:
        lines += ["", f"    internal {struct.name}(in {struct.c_name} raw)", "    {"]
        lines += [f"        {_property(field)} = {_reading(field)};" for field in struct.fields]
    return [*lines, "    }", "}"]


def files(header: Header) -> dict[str, list[str]]:
    body = ["internal static unsafe class Native", "{", f"    public const uint AbiVersion = {header.abi_version};"]
    for function in header.functions:
        parameters = ", ".join(map(_parameter, function.parameters))
        body += ["", '    [DllImport("engine", CallingConvention = CallingConvention.Cdecl, ExactSpelling = true)]']
        body += [f"    public static extern {_raw_type(function.result)} {function.name}({parameters});"]
    body += ["}"]
    for group, constants in header.choices.items():
        body += ["", f"public enum {choice_type(group)}", "{"]
        for constant in constants:
            body += [*_summary(constant.doc, "    "), f"    {pascal(constant.name)} = {constant.value},"]
        body += ["}"]
    for struct in header.structs:
        body += ["", "[StructLayout(LayoutKind.Sequential)]", f"internal unsafe struct {struct.c_name}", "{"]
        body += [f"    public {_raw_type(member)} {member.name};" for member in struct.members] + ["}"]
        if struct in header.public_structs:
            body += _class(struct)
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
    return {"bindings/csharp/LibEngine/Generated.cs": lines}
