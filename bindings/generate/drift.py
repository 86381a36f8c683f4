"""Checks that go beyond the generated files being fresh."""

import re
import subprocess
from pathlib import Path

from .header import Header

_FOR_NODE = {"release", "log_create", "log_write", "log_poll", "log_destroy", "plan_async", "plan_poll"}
# A binding's hand-written sources, and the functions that it has no use for.
_BINDINGS = {
    "bindings/cpp/libengine.hpp": {"abi_version", *_FOR_NODE},
    "bindings/go/*.go": {"create", "poll_completed", "poll_text", *_FOR_NODE},
    "bindings/node/src/*.ts": {"poll_completed", "poll_text", "step"},
    "bindings/python/libengine/*.py": {"create", "poll_completed", "poll_text", *_FOR_NODE},
    "bindings/csharp/LibEngine/*.cs": {"create", "poll_completed", "poll_text", *_FOR_NODE},
}


def unbound_functions(header: Header, root: Path) -> list[str]:
    faults = []
    for pattern, unused in _BINDINGS.items():
        sources = [path.read_text("utf-8") for path in root.glob(pattern) if "generated" not in path.name.lower()]
        bound = set(re.findall(r"\bengine_\w+", "".join(sources))) | {f"engine_{name}" for name in unused}
        faults += [
            f"{pattern} does not call {function.name}" for function in header.functions if function.name not in bound
        ]
    return faults


def misread_declarations(header: Header, root: Path) -> list[str]:
    """Has the C compiler confirm the layouts and signatures that the bindings are made from."""
    lines = ["#include <libengine.h>", "#include <stddef.h>"]
    for struct in header.structs:
        members = "".join(f"{m.base} {'*' * m.stars}{m.name};" for m in struct.members)
        lines += [f"struct __attribute__((packed)) Read{struct.name} {{{members}}};"]
        pair = struct.c_name, f"struct Read{struct.name}"
        facts = [f"sizeof({pair[0]}) == sizeof({pair[1]})"]
        facts += [f"offsetof({pair[0]}, {m.name}) == offsetof({pair[1]}, {m.name})" for m in struct.members]
        lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    for function in header.functions:
        parameters = ", ".join(parameter.declaration for parameter in function.parameters) or "void"
        lines += [f"{function.result.declaration}({parameters});"]
    command = ["cc", "-fsyntax-only", "-Werror", f"-I{root / 'include'}", "-xc", "-"]
    compiled = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True, check=False)
    code = re.sub(r"//.*", "", (root / "include/libengine.h").read_text("utf-8"))
    missed = set(re.findall(r"\b(engine_\w+)\(", code)) - {function.name for function in header.functions}
    return [f"{name} was not read" for name in missed] + ([compiled.stderr] if compiled.returncode else [])
