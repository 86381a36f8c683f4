"""Packs what cargo has built for this system as an archive, an npm tarball and a wheel. Needs npm, pip and wheel."""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from install import LICENSES, ROOT, VERSION, install, place

# By Python's name for the system and the processor: npm's name for the processor, and the wheel's tag.
PLATFORMS = {
    ("linux", "x86_64"): ("x64", "manylinux_2_28_x86_64"),
    ("darwin", "arm64"): ("arm64", "macosx_11_0_arm64"),
    ("win32", "AMD64"): ("x64", "win_amd64"),
}
BUILD_OUTPUTS = shutil.ignore_patterns("bin", "obj", "dist", "node_modules", "__pycache__")


def run(folder: Path, program: str, *arguments: str | Path) -> None:
    # On Windows npm is a .cmd file, which only `which` finds.
    subprocess.run([shutil.which(program) or program, *arguments], cwd=folder, check=True)


def staged(source: str, destination: Path) -> Path:
    shutil.copytree(ROOT / source, destination, ignore=BUILD_OUTPUTS)
    for license_file in LICENSES:
        shutil.copy(license_file, destination)
    return destination


def archive(prefix: Path, out: Path) -> None:
    for source in ("bindings/go", "bindings/csharp", "examples-c", "examples-love"):
        staged(source, prefix / "share/libengine" / Path(source).name)
    shutil.make_archive(
        str(out / prefix.name), "zip" if sys.platform == "win32" else "gztar", prefix.parent, prefix.name
    )


def npm_tarball(library: Path, processor: str, folder: Path, out: Path) -> None:
    run(folder, "npm", "ci", "--silent", "--ignore-scripts", "--no-audit", "--prefer-offline")
    run(folder, "npm", "run", "--silent", "build")
    place(library, folder / "dist" / library.name)
    run(folder, "npm", "pkg", "set", f"version={VERSION}", f"os[]={sys.platform}", f"cpu[]={processor}")
    run(folder, "npm", "pack", "--silent")
    (folder / f"libengine-{VERSION}.tgz").replace(out / f"libengine-{VERSION}-{sys.platform}-{processor}.tgz")


def wheel(library: Path, tag: str, folder: Path, out: Path) -> None:
    place(library, folder / "libengine" / library.name)
    project = folder / "pyproject.toml"
    project.write_text(re.sub(r"(?m)^version = .*", f'version = "{VERSION}"', project.read_text("utf-8")), "utf-8")
    run(folder, sys.executable, "-m", "pip", "wheel", "--quiet", "--disable-pip-version-check", "--wheel-dir", out, ".")
    untagged = out / f"libengine-{VERSION}-py3-none-any.whl"
    run(folder, sys.executable, "-m", "wheel", "tags", "--remove", "--platform-tag", tag, untagged)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("built", type=Path, help="cargo's output, such as target/release")
    parser.add_argument("out", type=Path, help="the folder for the three packages")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    system = (sys.platform, platform.machine())
    if system not in PLATFORMS:
        sys.exit(f"there are no packages for {' on '.join(system)}; release/install.py installs on any system")
    processor, tag = PLATFORMS[system]
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        prefix = Path(scratch, f"libengine-{VERSION}-{sys.platform}-{processor}")
        library = prefix / install(arguments.built, prefix).shared
        archive(prefix, out)
        npm_tarball(library, processor, staged("bindings/node", Path(scratch, "node")), out)
        wheel(library, tag, staged("bindings/python", Path(scratch, "python")), out)


if __name__ == "__main__":
    main()
