"""Installs what cargo has built, with the headers and the pkg-config and CMake files. The result can be moved."""

import argparse
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
VERSION = re.findall(r'(?m)^version = "(.*)"', (ROOT / "Cargo.toml").read_text("utf-8"))[0]
LICENSES = sorted(ROOT.glob("LICENSE-*"))


class Layout(NamedTuple):
    """Paths within the prefix. Cargo gives the files the same names."""

    linked: str
    shared: str
    others: tuple[str, ...]
    link_name: str = "engine"


LAYOUTS = [
    Layout("lib/libengine.so", "lib/libengine.so", ("lib/libengine.a", "bin/engine-cli")),
    Layout("lib/libengine.dylib", "lib/libengine.dylib", ("bin/engine-cli",)),
    Layout("lib/engine.dll.lib", "bin/engine.dll", ("bin/engine-cli.exe",), "engine.dll"),
    Layout("lib/libengine.dll.a", "bin/engine.dll", ("bin/engine-cli.exe",)),
]


def place(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    # Writing into a library that a program has mapped would crash that program.
    destination.unlink(missing_ok=True)
    shutil.copy(source, destination)


def install(built: Path, prefix: Path) -> Layout:
    layout = next((layout for layout in LAYOUTS if (built / Path(layout.linked).name).exists()), None)
    if not layout:
        sys.exit(f"{built} holds no library; run `cargo build --release --workspace` first")
    for name in {layout.linked, layout.shared, *layout.others}:
        place(built / Path(name).name, prefix / name)
    for header in ("include/libengine.h", "bindings/cpp/libengine.hpp"):
        place(ROOT / header, prefix / "include" / Path(header).name)
    for license_file in LICENSES:
        place(license_file, prefix / "share/libengine" / license_file.name)
    values = {"VERSION": VERSION, "SHARED": layout.shared, "LINKED": layout.linked, "LINK_NAME": layout.link_name}
    for folder, pattern in (("lib/pkgconfig", "*.pc"), ("lib/cmake/libengine", "*.cmake")):
        (prefix / folder).mkdir(parents=True, exist_ok=True)
        for template in (ROOT / "release").glob(pattern):
            text = re.sub(r"@(\w+)@", lambda name: values[name[1]], template.read_text("utf-8"))
            (prefix / folder / template.name).write_text(text, "utf-8")
    return layout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="cargo's output, such as target/release")
    parser.add_argument("prefix", type=Path)
    arguments = parser.parse_args()
    install(arguments.built, arguments.prefix)
