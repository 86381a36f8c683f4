"""What the makers of the packages share."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from install import LICENSES, ROOT

BUILD_OUTPUTS = shutil.ignore_patterns("bin", "obj", "dist", "node_modules", "__pycache__", ".godot")


class Build(NamedTuple):
    """What cargo has built, and for which system."""

    # As Node names them: "linux", "darwin" or "win32", and "x64" or "arm64".
    system: str
    processor: str
    library: Path
    command_line: Path
    # Cargo's output, which also has the Godot add-on.
    folder: Path


def run(folder: Path, program: str, *arguments: str | Path) -> None:
    # On Windows npm is a .cmd file, which only `which` finds.
    subprocess.run([shutil.which(program) or program, *arguments], cwd=folder, check=True)


def staged(source: str, destination: Path) -> Path:
    shutil.copytree(ROOT / source, destination, ignore=BUILD_OUTPUTS)
    for license_file in LICENSES:
        shutil.copy(license_file, destination)
    return destination
