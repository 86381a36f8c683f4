"""What engines and sessions share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self, Unpack

from ._generated import EngineRequest
from ._marshal import encode
from ._reply import Reply
from .types import Completion, Request


def raw_request(settings: Mapping[str, Any]) -> Any:
    return encode(EngineRequest, "engine_request_init", settings)


class Requester(ABC):
    @abstractmethod
    def submit(self, **request: Unpack[Request]) -> Reply:
        """Queues a request and returns at once."""

    def generate(self, **request: Unpack[Request]) -> Completion:
        """Runs a request to its end."""
        return self.submit(**request).result()

    def stream(self, **request: Unpack[Request]) -> Reply:
        """Queues a request whose text comes piece by piece."""
        request["stream"] = True
        return self.submit(**request)

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
