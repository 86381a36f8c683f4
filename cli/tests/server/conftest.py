import os
from collections.abc import Iterator

import pytest
from servers import GRANITE, Server

# No client may report to its makers.
os.environ.update(
    LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1"
)


def pytest_runtest_setup() -> None:
    if "LIBENGINE_SKIP_REAL_MODELS" in os.environ:
        pytest.skip("the server is NOT tested, as LIBENGINE_SKIP_REAL_MODELS is set")


@pytest.fixture(scope="session")
def server() -> Iterator[Server]:
    with Server() as started:
        yield started


@pytest.fixture(scope="session")
def granite() -> Iterator[Server]:
    with Server(model=GRANITE) as started:
        yield started
