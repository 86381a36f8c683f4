"""Puts the library and engine-cli into the wheel, and tags it with the systems that they run on.

Cargo builds them, unless LIBENGINE_WHEEL_FILES lists them, as it does when release/wheel_package.py packs a build.
LIBENGINE_WHEEL_PLATFORM is then the tag for a build that is not for Linux.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection
from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

ROOT = Path(__file__).resolve().parents[2]
BUILD = ["build", "--release", "--locked", "-p", "engine", "-p", "engine-cli"]
# The minor version of the oldest glibc that the project supports.
OLDEST_GLIBC = 28
# Version needs that name a feature of the loader, and the minor version of glibc that brought it.
GLIBC_FEATURES = {"GLIBC_ABI_DT_RELR": 36}
PROCESSORS = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}


def find_cargo() -> str:
    # A shell that was open while rustup installed does not have this folder on its PATH yet.
    rustup_folder = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo", "bin")
    cargo = shutil.which("cargo") or shutil.which("cargo", path=rustup_folder)
    if cargo is None:
        sys.exit(
            "libengine is built from source here, and cargo was not found. Install Rust from https://rustup.rs and a "
            "C compiler, or install a built wheel."
        )
    return cargo


def build() -> list[Path]:
    """Cargo tells where its outputs are, which depends on CARGO_TARGET_DIR and CARGO_BUILD_TARGET."""
    command = [find_cargo(), *BUILD, "--message-format=json-render-diagnostics"]
    cargo = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8", check=False)
    if cargo.returncode:
        sys.exit("cargo could not build libengine; its messages are above.")
    files = []
    for line in cargo.stdout.splitlines():
        match json.loads(line) if line.startswith("{") else None:
            case {"reason": "compiler-artifact", "target": {"name": "engine"}, "filenames": names}:
                files += [Path(name) for name in names if name.endswith((".so", ".dylib", ".dll"))]
            case {"reason": "compiler-artifact", "target": {"name": "engine-cli"}, "executable": str(name)}:
                files.append(Path(name))
    if len(files) != 2:
        sys.exit(
            f"cargo was to build a shared library and engine-cli, but built {[file.name for file in files]}. "
            "On musl, set RUSTFLAGS='-C target-feature=-crt-static'."
        )
    return files


def needed_glibc(elf: ELFFile) -> list[int]:
    """The minor versions that the loader will ask for."""
    minors = []
    for section in elf.iter_sections():
        if isinstance(section, GNUVerNeedSection):
            for name in (need.name for _, needs in section.iter_versions() for need in needs):
                if version := re.match(r"GLIBC_2\.(\d+)", name):
                    minors.append(int(version[1]))
                elif name in GLIBC_FEATURES:
                    minors.append(GLIBC_FEATURES[name])
    return minors


def linux_tag(files: list[Path]) -> str | None:
    """Read from the files, which may be for another processor. None if they are for another system."""
    minors = []
    processor = None
    for file in files:
        with file.open("rb") as stream:
            if stream.read(4) != b"\x7fELF":
                return None
            elf = ELFFile(stream)
            processor = PROCESSORS.get(elf["e_machine"])
            minors += needed_glibc(elf)
    return f"manylinux_2_{max(OLDEST_GLIBC, *minors)}_{processor}" if minors and processor else None


def own_tag() -> str:
    """It promises no more than that the files run on a machine like this one."""
    return next(tag for tag in platform_tags() if not tag.startswith(("manylinux", "musllinux")))


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            sys.exit("libengine has no editable install. Set PYTHONPATH to this folder, and set LIBENGINE_LIBRARY.")
        listed = os.environ.get("LIBENGINE_WHEEL_FILES")
        files = [Path(name) for name in listed.split(os.pathsep)] if listed else build()
        build_data["force_include"] |= {str(file): f"libengine/{file.name}" for file in files}
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{os.environ.get('LIBENGINE_WHEEL_PLATFORM') or linux_tag(files) or own_tag()}"
