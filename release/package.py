"""Packs what cargo has built as an archive, an npm tarball and a wheel. Needs npm and pip."""

import argparse
import platform
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from godot_package import pack_godot
from install import VERSION, install
from npm_package import pack_npm
from staging import Build, staged
from unity_package import pack_unity
from wheel_package import pack_wheel

PLATFORMS = ("linux-x64", "linux-arm64", "darwin-arm64", "win32-x64")
PROCESSORS = {"x86_64": "x64", "AMD64": "x64", "aarch64": "arm64", "arm64": "arm64"}
PACKERS = {"godot": pack_godot, "npm": pack_npm, "unity": pack_unity, "wheel": pack_wheel}


def pack_archive(build: Build, prefix: Path, out: Path) -> None:
    for source in ("bindings/go", "bindings/csharp", "examples-c", "examples-love"):
        staged(source, prefix / "share/libengine" / Path(source).name)
    if build.system == "win32":
        shutil.make_archive(str(out / prefix.name), "zip", prefix.parent, prefix.name)
    else:
        # Python's default level, 9, takes several times as long for much the same size.
        with tarfile.open(out / f"{prefix.name}.tar.gz", "w:gz", compresslevel=6) as tarball:
            tarball.add(prefix, prefix.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="cargo's output, such as target/release")
    parser.add_argument("out", type=Path, help="the folder for the packages")
    own_platform = f"{sys.platform}-{PROCESSORS.get(platform.machine(), platform.machine())}"
    parser.add_argument("--platform", default=own_platform, help="what it was built for")
    parser.add_argument("--only", nargs="*", choices=PACKERS, default=PACKERS, help="the packages beside the archive")
    arguments = parser.parse_args()
    if arguments.platform not in PLATFORMS:
        sys.exit(f"there are no packages for {arguments.platform}; release/install.py installs on any system")
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        prefix = Path(scratch, f"libengine-{VERSION}-{arguments.platform}")
        library = prefix / install(arguments.built, prefix).shared
        system, processor = arguments.platform.split("-")
        build = Build(system, processor, library, next(prefix.glob("bin/engine-cli*")), arguments.built)
        pack_archive(build, prefix, out)
        for name in arguments.only:
            PACKERS[name](build, Path(scratch), out)


if __name__ == "__main__":
    main()
