"""Packs the Godot add-on, alone and inside its demo project."""

import shutil
from pathlib import Path

from install import VERSION, place
from staging import Build, staged

LIBRARIES = {"linux": "libengine_godot.so", "darwin": "libengine_godot.dylib", "win32": "engine_godot.dll"}


def pack_godot(build: Build, scratch: Path, out: Path) -> None:
    platform = f"{build.system}-{build.processor}"
    project = staged("bindings/godot/demo", scratch / "libengine-godot-demo")
    addon = staged("bindings/godot/addon", project / "addons/libengine")
    place(build.folder / LIBRARIES[build.system], addon / "bin" / platform / LIBRARIES[build.system])
    shutil.make_archive(str(out / f"libengine-godot-{VERSION}-{platform}"), "zip", project, "addons")
    shutil.make_archive(str(out / f"{project.name}-{VERSION}-{platform}"), "zip", scratch, project.name)
