import argparse
import subprocess
import sys
from pathlib import Path

from . import csharp, drift, go, node, python, reference
from .header import parse

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser("scripts/generate-bindings")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a binding has drifted")
    only_checks = parser.parse_args().check
    header = parse((ROOT / "include/libengine.h").read_text("utf-8"))
    faults = []
    for language in (csharp, go, node, python, reference):
        for name, lines in language.files(header).items():
            path, text = ROOT / name, "\n".join(lines) + "\n"
            if language is go:
                text = subprocess.check_output("gofmt", input=text, text=True)
            if not only_checks:
                path.write_text(text, "utf-8")
            elif path.read_text("utf-8") != text:
                faults.append(f"{name} is stale; run scripts/generate-bindings")
    faults += drift.misread_declarations(header, ROOT) + drift.unbound_functions(header, ROOT)
    sys.exit("\n".join(faults) or None)


main()
