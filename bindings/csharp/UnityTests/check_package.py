"""Checks an unpacked Unity package for Linux against the rules of Unity's package manager.

python3 check_package.py FOLDER VERSION
"""

import json
import re
import sys
from pathlib import Path


def main() -> None:
    package, version = Path(sys.argv[1]), sys.argv[2]
    manifest = json.loads((package / "package.json").read_text("utf-8"))
    assert manifest["version"] == version, f"package.json must have the version {version}"
    assert all((package / sample["path"]).is_dir() for sample in manifest["samples"])
    assert json.loads((package / "LibEngine.asmdef").read_text("utf-8"))["allowUnsafeCode"]

    paths = {path for path in package.rglob("*") if "Samples~" not in path.parts}
    metas = {path for path in paths if path.suffix == ".meta"}
    unpaired = {meta.with_suffix("") for meta in metas} ^ (paths - metas)
    assert not unpaired, f"a file or its .meta is missing: {unpaired}"
    guids = {re.findall(r"(?m)^guid: ([0-9a-f]{32})$", meta.read_text("utf-8"))[0] for meta in metas}
    assert len(guids) == len(metas), "two files have the same GUID"

    plugin = (package / "Plugins/libengine.so.meta").read_text("utf-8")
    enabled = re.findall(r"(\S.*)\n +second:\n +enabled: 1", plugin)
    assert enabled == ["Editor: Editor", "Standalone: Linux64"] and "OS: Linux" in plugin, plugin


main()
