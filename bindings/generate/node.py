"""Tables for `native.ts` and `marshal.ts`, the public types, and the manifest for an install from git."""

import json
import re
from pathlib import Path

from .header import NOTICE, Field, Header, Kind, Struct, Variable, camel, choice_type
from .wording import Spelling, comment, in_writing_order, reworded

_PACKAGE = "bindings/node"
_SPELLING = Spelling(
    field=lambda _, field: camel(field.name),
    choice=lambda _, name: json.dumps(name),
    functions={
        "engine_info": "Engine.info",
        "engine_gpu": "gpus",
        "engine_unpin": "Engine.unpin",
        "engine_adapter_load": "Engine.loadAdapter",
    },
    minus_infinity="-Infinity",
    can_step=False,
)
# By struct and field. A setting also takes a string that holds JSON.
_JSON_TYPES = {
    ("Request", "messages"): "readonly ChatMessage[] | Chat | string",
    ("Request", "tools"): "readonly ToolDefinition[] | string",
    ("Request", "json_schema"): "JsonSchema | string",
    ("Completion", "tool_calls"): "ToolCall[]",
    ("Message", "tool_calls"): "ToolCall[]",
    ("SessionInfo", "messages"): "ChatMessage[]",
}


def _in_milliseconds(field: Field) -> str | None:
    """The name of a duration's twin, such as `deadlineMs` for `deadline_us`."""
    name, is_duration = re.subn(r"_us(?=_|$)", "_ms", field.name)
    return camel(name) if is_duration else None


def _member_type(member: Variable, is_input: bool) -> str:
    if member.stars == 0 and not member.base.endswith("Callback"):
        return member.base
    return "const char **" if is_input and member.stars == 2 else "void *"


def _annotation(field: Field, is_input: bool) -> str:
    return {
        Kind.NUMBER: "number | bigint" if is_input and field.base == "uint64_t" else "number",
        Kind.FLAG: "boolean",
        Kind.CHOICE: choice_type(field.choice),
        Kind.TEXT: "string",
        Kind.JSON: "object | string" if is_input else "unknown",
        Kind.TEXTS: "string | readonly string[]" if is_input else "string[]",
        Kind.ARRAY: "ArrayLike<number>" if is_input else "number[]",
        Kind.BYTES: "Uint8Array",
        Kind.ADDRESS: "bigint",
        Kind.BIASES: "Record<number, number> | ReadonlyMap<number, number>",
        Kind.TABLE: "number[][]",
        Kind.OTHERS: "Completion[]",
    }[field.kind]


def _doc(doc: str, indent: str) -> list[str]:
    lines = comment(doc, f"{indent} * ")
    if len(lines) == 1:
        return [f"{indent}/** {lines[0].lstrip(' *')} */"]
    return [f"{indent}/**", *lines, f"{indent} */"] if lines else []


def _raw(header: Header) -> list[str]:
    lines = [f"export const ABI_VERSION = {header.abi_version};", ""]
    lines += ["export const CHOICES: Record<string, Record<string, number>> = {"]
    lines += [
        f"  {group}: {json.dumps({c.name: int(c.value) for c in items})}," for group, items in header.choices.items()
    ]
    lines += ["};", "", "export const MEMBERS = {"]
    for struct in header.structs:
        lines += [f"  {struct.c_name}: {{"]
        lines += [f'    {member.name}: "{_member_type(member, struct.is_input)}",' for member in struct.members]
        lines += ["  },"]
    lines += [
        "};",
        "",
        "/** The detail is its choices, its member of lengths, its number type, or its twin in microseconds. */",
    ]
    lines += ["export type Field = [kind: string, member: string, count: string, detail: string];", ""]
    lines += ["export const FIELDS: Record<keyof typeof MEMBERS, Record<string, Field>> = {"]
    for struct in header.structs:
        lines += [f"  {struct.c_name}: {{"]
        for field in in_writing_order(struct.fields):
            row = [field.kind.name.lower(), field.member, field.count, field.choice or field.lens or field.base]
            lines += [f"    {camel(field.name)}: {json.dumps(row)},"]
            if twin := _in_milliseconds(field):
                lines += [f"    {twin}: {json.dumps(['milliseconds', field.member, '', camel(field.name)])},"]
        lines += ["  },"]
    lines += ["};", "", "/** The result, the inputs, and the outputs that `call` returns. */"]
    lines += ["export const FUNCTIONS = {"]
    for function in header.functions:
        inputs, outputs = [], []
        for parameter in function.parameters:
            if parameter.stars == 1 and parameter.base.startswith("Engine"):
                inputs.append(f"{'inout ' * parameter.is_output}{parameter.base}")
            elif parameter.is_output:
                outputs.append("void *" if parameter.stars == 2 else parameter.base)
            else:
                inputs.append("void *" if parameter.stars else parameter.base)
        result = "const char *" if function.result.stars else function.result.base
        lines += [f"  {function.name}: {json.dumps([result, inputs, outputs])},"]
    return [*lines, "} as const;"]


def _property(field: Field, struct: Struct, header: Header) -> list[str]:
    name, optional = camel(field.name), "?" * struct.is_input
    annotation = _JSON_TYPES.get((struct.name, field.name)) or _annotation(field, struct.is_input)
    doc = reworded(field.doc, header, _SPELLING, struct)
    if field.name in ("model", "draft_model"):
        doc += " A hub name such as `owner/repo` is downloaded."
    twin = _in_milliseconds(field)
    if not twin:
        return [*_doc(doc, "  "), f"  {name}{optional}: {annotation};"]
    return [
        *_doc(f"{doc} In milliseconds.", "  "),
        f"  {twin}{optional}: number;",
        *_doc(f"`{twin}` in microseconds.", "  "),
        f"  {name}{optional}: {annotation};",
    ]


def _types(header: Header) -> list[str]:
    lines = ['import type { Chat, ChatMessage, JsonSchema, ToolCall, ToolDefinition } from "./chat.js";', ""]
    lines += [
        f"export type {choice_type(group)} = {' | '.join(json.dumps(c.name) for c in items)};"
        for group, items in header.choices.items()
    ]
    for struct in header.public_structs:
        lines += ["", *_doc(reworded(struct.doc, header, _SPELLING, struct), ""), f"export interface {struct.name} {{"]
        lines += [line for field in struct.fields for line in _property(field, struct, header)]
        lines += ["}"]
    return lines


def _root_manifest() -> list[str]:
    """Given a git URL, npm reads the manifest at the repository's root. This is the binding's, moved there."""
    text = (Path(__file__).parents[2] / _PACKAGE / "package.json").read_text("utf-8")
    manifest = json.loads(re.sub(r'"(\./)?dist\b', rf'"\1{_PACKAGE}/dist', text))
    manifest["scripts"] = {"prepare": f"node {_PACKAGE}/build-from-source.js && tsc --project {_PACKAGE}"}
    manifest["devDependencies"] = {name: manifest["devDependencies"][name] for name in ("@types/node", "typescript")}
    notice = f"Generated by scripts/generate-bindings from {_PACKAGE}/package.json, for `npm install git+URL`."
    return json.dumps({"//": notice, **manifest}, indent=2).splitlines()


def files(header: Header) -> dict[str, list[str]]:
    return {
        f"{_PACKAGE}/src/generated.ts": [f"// {NOTICE}", *_raw(header)],
        f"{_PACKAGE}/src/types.ts": [f"// {NOTICE}", *_types(header)],
        "package.json": _root_manifest(),
    }
