"""Packs the Node binding with the library."""

from pathlib import Path

from install import VERSION, place
from staging import Build, run, staged


def pack_npm(build: Build, scratch: Path, out: Path) -> None:
    folder = staged("bindings/node", scratch / "node")
    run(folder, "npm", "ci", "--silent", "--ignore-scripts", "--no-audit", "--prefer-offline")
    run(folder, "npm", "run", "--silent", "build")
    place(build.library, folder / "dist" / build.library.name)
    run(folder, "npm", "pkg", "set", f"version={VERSION}", f"os[]={build.system}", f"cpu[]={build.processor}")
    run(folder, "npm", "pack", "--silent")
    (folder / f"libengine-{VERSION}.tgz").replace(out / f"libengine-{VERSION}-{build.system}-{build.processor}.tgz")
