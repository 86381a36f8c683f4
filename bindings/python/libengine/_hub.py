"""Turns a hub name into a path by running `engine-cli fetch --json`, which chooses and caches the files."""

import json
import os
import queue
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ._command_line import PACKAGED
from ._generated import CHOICES
from ._log import logger
from ._native import EngineError
from ._polling import Polled, finish
from .types import Duration, Options


@dataclass(frozen=True)
class Download:
    """How far the download of one file has come."""

    file: str
    bytes: int
    # 0 if the hub does not tell.
    total_bytes: int


OnDownload = Callable[[Download], object]


def _failure(message: str) -> EngineError:
    return EngineError(CHOICES["ERROR"]["io"], message)


class _Fetcher:
    """The child process. A thread reads its output, since Windows cannot poll a pipe."""

    def __init__(self, name: str, draws_bar: bool) -> None:
        program = str(PACKAGED) if PACKAGED.exists() else shutil.which(PACKAGED.name) or str(PACKAGED)
        try:
            self._child = subprocess.Popen(
                [program, "fetch", "--json", "--", name],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=None if draws_bar else subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                creationflags=0 if draws_bar else getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )
        except (OSError, ValueError) as cause:
            raise _failure(f"{name} is not a path here, and engine-cli cannot be run to fetch it: {cause}") from cause
        # None follows the last line.
        self.lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, args=[self._child.stdout], name="engine-fetch", daemon=True)
        self._reader.start()

    def _read(self, output: Iterable[str]) -> None:
        for line in output:
            self.lines.put(line)
        self.lines.put(None)

    def close(self) -> None:
        """The cache keeps the part that has come, and the next download goes on from there."""
        with self._child:
            self._child.kill()
            self._reader.join()


def _report(line: str) -> dict[str, Any]:
    """A line that is no JSON object is from standard error."""
    try:
        report = json.loads(line)
    except ValueError:
        return {}
    return report if isinstance(report, dict) else {}


def fetching(name: str, on_download: OnDownload | None) -> Polled[str]:
    """A path, and whatever else is no hub name, comes back as it is."""
    if os.path.exists(name):
        return name
    other_output = ""
    with closing(_Fetcher(name, draws_bar=on_download is None and os.isatty(2))) as fetcher:
        while True:
            while fetcher.lines.empty():
                yield
            line = fetcher.lines.get()
            if line is None:
                raise _failure(f"engine-cli ended before it had fetched {name}. {other_output}".strip())
            match _report(line):
                case {"path": str(path)}:
                    return path
                case {"error": message}:
                    raise _failure(message)
                case {"note": note}:
                    logger.info(note)
                case {"file": file, "bytes": done, "total_bytes": total}:
                    if on_download:
                        on_download(Download(file, done, total))
                case _:
                    other_output += line


def fetching_models(options: Options, on_download: OnDownload | None) -> Polled[Options]:
    """Gives the options with paths in place of hub names."""
    fetched = options.copy()
    for setting in ("model", "draft_model"):
        name = options.get(setting)
        if name and isinstance(name, str):
            fetched[setting] = yield from fetching(name, on_download)
    return fetched


def fetch(name: str, *, on_download: OnDownload | None = None, timeout: Duration | None = None) -> str:
    """Downloads a model by its hub name, unless it is in the cache, and gives its path."""
    path = finish(fetching(name, on_download), timeout)
    if not os.path.exists(path):
        raise _failure(f"{name} is neither a path here nor a hub name such as owner/repo")
    return path
