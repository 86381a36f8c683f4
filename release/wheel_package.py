"""Packs the Python binding with the library and the command line, through bindings/python/hatch_build.py."""

import os
import subprocess
import sys
from pathlib import Path

from install import ROOT
from staging import Build

# A Linux build's tag is read from its files.
TAGS = {("darwin", "arm64"): "macosx_11_0_arm64", ("win32", "x64"): "win_amd64"}


def pack_wheel(build: Build, _scratch: Path, out: Path) -> None:
    settings = {
        "LIBENGINE_WHEEL_FILES": f"{build.library}{os.pathsep}{build.command_line}",
        "LIBENGINE_WHEEL_PLATFORM": "" if build.system == "linux" else TAGS[build.system, build.processor],
    }
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    command = [*pip, "wheel", "--no-deps", "--wheel-dir", str(out), str(ROOT / "bindings/python")]
    subprocess.run(command, env=os.environ | settings, check=True)
