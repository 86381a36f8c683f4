"""The copy of `engine-cli` that the package carries."""

import os
import subprocess
import sys
from pathlib import Path

PACKAGED = Path(__file__).with_name("engine-cli.exe" if sys.platform == "win32" else "engine-cli")


def main() -> None:
    """The command that pip puts on the PATH."""
    command = [str(PACKAGED), *sys.argv[1:]]
    if sys.platform == "win32":  # There, exec would return to the shell at once.
        sys.exit(subprocess.call(command))
    os.execv(PACKAGED, command)
