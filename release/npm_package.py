"""Packs the Node binding with the library and the command line."""

from pathlib import Path

from install import VERSION, place
from staging import Build, run, staged


def pack_npm(build: Build, scratch: Path, out: Path) -> None:
    folder = staged("bindings/node", scratch / "node")
    run(folder, "npm", "ci", "--silent", "--ignore-scripts", "--no-audit", "--prefer-offline")
    run(folder, "npm", "run", "--silent", "build")
    for built in (build.library, build.command_line):
        place(built, folder / "dist" / built.name)
    system = (f"os[]={build.system}", f"cpu[]={build.processor}", f"bin.engine-cli=dist/{build.command_line.name}")
    run(folder, "npm", "pkg", "set", f"version={VERSION}", *system)
    run(folder, "npm", "pack", "--silent")
    (folder / f"libengine-{VERSION}.tgz").replace(out / f"libengine-{VERSION}-{build.system}-{build.processor}.tgz")
