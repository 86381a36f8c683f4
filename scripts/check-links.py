"""Checks that the links in the tracked Markdown files lead to tracked files and to headings that exist, and that every
page of docs/ that a tracked text file names exists.

    python3 scripts/check-links.py

It prints each fault as FILE:LINE: CAUSE, and its exit status is then 1. Links to other sites are not followed.
"""

import posixpath
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).resolve().parent.parent

CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"(`+)(?:(?!\n\n).)+?\1", re.DOTALL)
HEADING = re.compile(r"^#{1,6} +(.+)$", re.MULTILINE)
# The target of `[text](target)`, or of a line `[label]: target`.
LINK = re.compile(r"(?:\]\(|^\[[^\]^]+\]: +)([^\s)]+)", re.MULTILINE)
URL = re.compile(r"[a-z][a-z0-9+.-]*:|//")
# Any other name in capitals is a placeholder.
NAMED_PAGE = re.compile(r"(?<![\w/.-])(docs/(?:[a-z0-9_/-]|README)+\.md)(?:#([\w-]+))?")


def git_paths(*arguments: str) -> list[str]:
    output = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=True, encoding="utf-8").stdout
    return [path for path in output.split("\0") if path and (ROOT / path).exists()]


def read(path: str) -> str:
    return (ROOT / path).read_text(encoding="utf-8", errors="replace")


def without(pattern: re.Pattern[str], text: str) -> str:
    """Removes the matches but for their line ends, so that line numbers stay right."""
    return pattern.sub(lambda match: "\n" * match[0].count("\n"), text)


def anchors(page: str) -> set[str]:
    """The anchors that GitHub gives to the page's headings. A repeated heading gets -1, -2 and so on."""
    found = set()
    seen: Counter[str] = Counter()
    for heading in HEADING.findall(without(CODE_BLOCK, read(page))):
        words = re.sub(r"\]\([^)]*\)", "", heading).strip().lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        found.add(f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor)
        seen[anchor] += 1
    return found


def targets(path: str) -> Iterator[tuple[int, str, str]]:
    """Gives the line, the path from the root and the anchor, which may be empty, of all that the file refers to."""
    text = read(path)
    for match in NAMED_PAGE.finditer(text):
        yield text.count("\n", 0, match.start()) + 1, match[1], match[2] or ""
    if not path.endswith(".md"):
        return
    prose = without(CODE_SPAN, without(CODE_BLOCK, text))
    for match in LINK.finditer(prose):
        if URL.match(match[1]):
            continue
        relative, _, anchor = unquote(match[1]).partition("#")
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), relative)) if relative else path
        yield prose.count("\n", 0, match.start()) + 1, target, anchor


def main() -> None:
    files = git_paths("ls-files", "-z")
    existing = {*files, *(folder.as_posix() for path in files for folder in Path(path).parents)}
    page_anchors = {path: anchors(path) for path in files if path.endswith(".md")}
    faults = set()
    for path in git_paths("grep", "-Ilz", ""):
        for line, target, anchor in targets(path):
            if target not in existing:
                faults.add((path, line, f"{target} is not a tracked file or folder"))
            elif anchor and target in page_anchors and anchor not in page_anchors[target]:
                faults.add((path, line, f"{target} has no heading for #{anchor}"))
    for path, line, cause in sorted(faults):
        print(f"{path}:{line}: {cause}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
