"""The API reference."""

from .header import Header, Variable


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


def _row(member: Variable) -> str:
    return f"| `{member.declaration}` | {_cell(member.doc)} |"


def files(header: Header) -> dict[str, list[str]]:
    lines = [
        "# API reference",
        "",
        "`scripts/generate-bindings` writes this page from [`libengine.h`](../include/libengine.h), whose opening",
        "gives the rules for ownership, errors, threads and versions. [The C API](c.md) is the guide, and",
        "[Getting started](start.md#names) tells how each language spells these names.",
        "",
        "## Functions",
    ]
    for function in header.functions:
        parameters = [parameter.declaration for parameter in function.parameters] or ["void"]
        is_long = len(function.result.declaration + ", ".join(parameters)) > 115
        listed = "\n    " + ",\n    ".join(parameters) if is_long else ", ".join(parameters)
        lines += ["", f"### {function.name}", "```c", f"{function.result.declaration}({listed});", "```", function.doc]
    lines += ["", "## Structs"]
    for struct in header.structs:
        lines += ["", f"### {struct.c_name}", struct.doc, "", "| Field | Meaning |", "|---|---|"]
        lines += map(_row, struct.members)
    lines += ["", "## Constants", "", "| Name | Value | Meaning |", "|---|---|---|"]
    lines += [f"| `ENGINE_{c.name}` | `{c.value}` | {_cell(c.doc)} |" for c in header.constants]
    return {"docs/reference.md": lines}
