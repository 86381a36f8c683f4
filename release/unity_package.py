"""Packs the C# binding with the library, for Unity's package manager."""

import tarfile
import uuid
from pathlib import Path

from install import LICENSES, VERSION, place
from staging import Build, staged

NAME = "com.libengine.unity"
# Unity's names for the editor's system, the player's target and the processor.
SYSTEMS = {
    ("linux", "x64"): ("Linux", "Linux64", "x86_64"),
    ("darwin", "arm64"): ("OSX", "OSXUniversal", "ARM64"),
    ("win32", "x64"): ("Windows", "Win64", "x86_64"),
}
# Unity would otherwise give the library to every platform.
PLUGIN_SETTINGS = """\
PluginImporter:
  serializedVersion: 2
  isPreloaded: 0
  isOverridable: 1
  platformData:
  - first:
      Any:
    second:
      enabled: 0
      settings: {{}}
  - first:
      Editor: Editor
    second:
      enabled: 1
      settings:
        CPU: {processor}
        DefaultValueInitialized: true
        OS: {system}
  - first:
      Standalone: {target}
    second:
      enabled: 1
      settings:
        CPU: {processor}
"""


def write_meta(package: Path, name: str, settings: str = "") -> None:
    """The GUID comes from the path, as in bindings/generate/csharp.py, which writes those of the sources."""
    guid = uuid.uuid5(uuid.NAMESPACE_URL, f"{NAME}/{name}").hex
    (package / f"{name}.meta").write_bytes(f"fileFormatVersion: 2\nguid: {guid}\n{settings}".encode())


def pack_unity(build: Build, scratch: Path, out: Path) -> None:
    if (build.system, build.processor) not in SYSTEMS:
        print(f"There is no Unity package for {build.system}-{build.processor}, as Unity's editor does not run there.")
        return
    system, target, processor = SYSTEMS[build.system, build.processor]
    package = staged("bindings/csharp/LibEngine", scratch / "unity")
    for license_file in LICENSES:
        write_meta(package, license_file.name)
    plugin = f"Plugins/{build.library.name}"
    place(build.library, package / plugin)
    write_meta(package, "Plugins", "folderAsset: yes\n")
    write_meta(package, plugin, PLUGIN_SETTINGS.format(system=system, target=target, processor=processor))
    # Unity reads npm's form of tarball, in which everything is under "package".
    name = f"{NAME}-{VERSION}-{build.system}-{build.processor}.tgz"
    with tarfile.open(out / name, "w:gz", compresslevel=6) as tarball:
        tarball.add(package, "package")
