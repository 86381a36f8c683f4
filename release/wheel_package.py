"""Packs the Python binding with the library."""

import re
import sys
from pathlib import Path

from install import VERSION, place
from staging import Build, run, staged

TAGS = {
    ("linux", "x64"): "manylinux_2_28_x86_64",
    ("linux", "arm64"): "manylinux_2_28_aarch64",
    ("darwin", "arm64"): "macosx_11_0_arm64",
    ("win32", "x64"): "win_amd64",
}


def pack_wheel(build: Build, scratch: Path, out: Path) -> None:
    folder = staged("bindings/python", scratch / "python")
    tag = TAGS[build.system, build.processor]
    place(build.library, folder / "libengine" / build.library.name)
    project = folder / "pyproject.toml"
    project.write_text(re.sub(r"(?m)^version = .*", f'version = "{VERSION}"', project.read_text("utf-8")), "utf-8")
    run(folder, sys.executable, "-m", "pip", "wheel", "--quiet", "--disable-pip-version-check", "--wheel-dir", out, ".")
    untagged = out / f"libengine-{VERSION}-py3-none-any.whl"
    run(folder, sys.executable, "-m", "wheel", "tags", "--remove", "--platform-tag", tag, untagged)
