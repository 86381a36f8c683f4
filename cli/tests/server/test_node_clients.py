"""Runs each test file of cli/tests/clients against the Granite server that the Python tests share."""

import os
import subprocess
from pathlib import Path

import pytest
from servers import PATIENCE_SECONDS, PROJECT, Server

FILES = sorted((PROJECT / "cli/tests/clients").glob("*.test.js"))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_a_node_client(granite: Server, file: Path) -> None:
    environment = os.environ | {"LIBENGINE_URL": granite.url}
    subprocess.run(["node", "--test", file], env=environment, check=True, timeout=PATIENCE_SECONDS)
