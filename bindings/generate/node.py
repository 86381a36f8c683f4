"""Tables for `native.ts` and `marshal.ts`, and the public types."""

import json

from .header import NOTICE, Field, Header, Kind, Variable, camel, choice_type
from .wording import comment, in_writing_order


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
    lines += ["};", "", "/** The detail is its group of choices, the member with its lengths, or its number type. */"]
    lines += ["export type Field = [kind: string, member: string, count: string, detail: string];", ""]
    lines += ["export const FIELDS: Record<keyof typeof MEMBERS, Record<string, Field>> = {"]
    for struct in header.structs:
        lines += [f"  {struct.c_name}: {{"]
        for field in in_writing_order(struct.fields):
            row = [field.kind.name.lower(), field.member, field.count, field.choice or field.lens or field.base]
            lines += [f"    {camel(field.name)}: {json.dumps(row)},"]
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


def _types(header: Header) -> list[str]:
    lines = [
        f"export type {choice_type(group)} = {' | '.join(json.dumps(c.name) for c in items)};"
        for group, items in header.choices.items()
    ]
    for struct in header.public_structs:
        lines += ["", *_doc(struct.doc, ""), f"export interface {struct.name} {{"]
        for field in struct.fields:
            lines += _doc(field.doc, "  ")
            lines += [f"  {camel(field.name)}{'?' * struct.is_input}: {_annotation(field, struct.is_input)};"]
        lines += ["}"]
    return lines


def files(header: Header) -> dict[str, list[str]]:
    return {
        "bindings/node/src/generated.ts": [f"// {NOTICE}", *_raw(header)],
        "bindings/node/src/types.ts": [f"// {NOTICE}", *_types(header)],
    }
