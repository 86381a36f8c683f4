"""What engines and sessions share."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, TypeVar, Unpack, overload

from pydantic import TypeAdapter

from . import _tool_loop
from ._closable import Closable
from ._generated import EngineRequest
from ._marshal import encode
from ._parse import Parser
from ._reply import Reply
from ._time import Timer
from ._tool_loop import Functions, OnText, ToolLoop, ToolRun
from .types import Completion, Duration, Request

if TYPE_CHECKING:
    from ._session import Session

T = TypeVar("T")
_MAX_ROUNDS = 8


def raw_request(settings: Mapping[str, Any]) -> Any:
    return encode(EngineRequest, "engine_request_init", settings)


class Requester(Closable):
    @abstractmethod
    def submit(self, **request: Unpack[Request]) -> Reply:
        """Queues a request and returns at once."""

    @abstractmethod
    def _conversation(self, request: Request) -> "Session | nullcontext[Session]":
        """The session that holds a tool loop's history for the length of a `with`."""

    def generate(self, *, timeout: Duration | None = None, **request: Unpack[Request]) -> Completion:
        """Runs a request to its end. After `timeout` it is cancelled, and TimeoutError is raised."""
        timer = Timer(timeout)
        with self.submit(**request) as reply:
            return reply._result_within(timer)

    def stream(self, **request: Unpack[Request]) -> Reply:
        """Queues a request whose text comes piece by piece."""
        request["stream"] = True
        return self.submit(**request)

    @overload
    def parse(
        self, shape: type[T] | TypeAdapter[T], /, *, timeout: Duration | None = None, **request: Unpack[Request]
    ) -> T: ...

    @overload
    def parse(self, shape: object, /, *, timeout: Duration | None = None, **request: Unpack[Request]) -> Any: ...

    def parse(self, shape: object, /, *, timeout: Duration | None = None, **request: Unpack[Request]) -> Any:
        """Gives the reply as a checked value, or raises ReplyError.

        `shape` is a pydantic model, any other type that pydantic's TypeAdapter takes, an adapter, or a JSON Schema.
        """
        parser = Parser(shape)
        return parser.value(self.generate(timeout=timeout, **parser.request(request)))

    @overload
    async def async_parse(self, shape: type[T] | TypeAdapter[T], /, **request: Unpack[Request]) -> T: ...

    @overload
    async def async_parse(self, shape: object, /, **request: Unpack[Request]) -> Any: ...

    async def async_parse(self, shape: object, /, **request: Unpack[Request]) -> Any:
        """`parse`, for asyncio."""
        parser = Parser(shape)
        return parser.value(await self.submit(**parser.request(request)))

    def run_tools(
        self,
        functions: Functions,
        /,
        *,
        max_rounds: int = _MAX_ROUNDS,
        on_text: OnText | None = None,
        timeout: Duration | None = None,
        **request: Unpack[Request],
    ) -> ToolRun:
        """Offers the functions as tools, and runs the model's calls in order until it replies without one.

        A function's exception ends the loop and reaches the caller. So do ReplyError, for a reply with calls that was
        cut short, and MaxRoundsError. `on_text` gets the text of every reply as it comes.
        """
        timer = Timer(timeout)
        with self._conversation(request) as session:
            return _tool_loop.run(ToolLoop(session, functions, max_rounds, on_text, request), timer)

    async def async_run_tools(
        self,
        functions: Functions,
        /,
        *,
        max_rounds: int = _MAX_ROUNDS,
        on_text: OnText | None = None,
        **request: Unpack[Request],
    ) -> ToolRun:
        """`run_tools`, for asyncio. Plain functions run on the event loop too."""
        async with self._conversation(request) as session:
            return await _tool_loop.async_run(ToolLoop(session, functions, max_rounds, on_text, request))
