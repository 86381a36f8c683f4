"""The loop of replies, calls and results. `ToolLoop` has its rules, and the two functions after it do the waiting."""

import asyncio
import inspect
import json
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json

from ._native import EngineError
from ._parse import check_is_whole
from ._reply import Reply, running_loop
from ._schema import faults
from ._time import Timer
from ._tool import Tool
from .chat import ToolCall
from .types import Completion, Request

if TYPE_CHECKING:
    from ._session import Session

Functions = Iterable[Callable[..., object] | Tool]
OnText = Callable[[str], object]

# The result of each call that is open when the loop ends early.
_NOT_COMPLETED = "The call was not completed."


@dataclass(frozen=True)
class CallResult:
    """A call that the model made, and what came of it."""

    id: str
    name: str
    # As the function got them. If they were refused, as the model wrote them.
    arguments: dict[str, Any]
    # What the function returned.
    result: object
    # What the model was told.
    text: str
    # The arguments were not valid, so the function was not run.
    is_refused: bool = False


@dataclass(frozen=True)
class ToolRun:
    """The last reply, and the calls that led to it."""

    completion: Completion
    calls: list[CallResult]

    @property
    def text(self) -> str:
        return self.completion.text


class MaxRoundsError(Exception):
    """After `max_rounds` replies with calls, `completion` has more, which were not run. `calls` has the others."""

    def __init__(self, message: str, completion: Completion, calls: list[CallResult]) -> None:
        super().__init__(message, completion, calls)
        self.completion = completion
        self.calls = calls

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class _CheckedCall:
    id: str
    tool: Tool
    arguments: dict[str, Any]
    # Why the arguments are not valid, if they are not.
    fault: str = ""

    def run(self) -> object:
        return self.tool._call(self.arguments)


def _tools_by_name(functions: Functions) -> dict[str, Tool]:
    if not isinstance(functions, Iterable) or isinstance(functions, str):
        raise TypeError("run_tools takes a list of functions first")
    tools: dict[str, Tool] = {}
    for function in functions:
        tool = function if isinstance(function, Tool) else Tool(function)
        if tool.name in tools:
            raise ValueError(f"two tools are named {tool.name}; rename one with libengine.Tool")
        tools[tool.name] = tool
    if not tools:
        raise ValueError("run_tools needs at least one function")
    return tools


def _as_text(name: str, result: object) -> str:
    if isinstance(result, str):
        return result
    try:
        return str(to_json(result, inf_nan_mode="null").decode())
    except PydanticSerializationError as cause:
        raise TypeError(f"the result of {name} cannot be written as JSON: {cause}") from cause


class ToolLoop:
    def __init__(
        self, session: "Session", functions: Functions, max_rounds: int, on_text: OnText | None, request: Request
    ) -> None:
        if request.get("tools") is not None:
            raise TypeError("run_tools makes tools from its functions, so leave tools out")
        if request.get("pin"):
            raise TypeError("run_tools makes several requests, so leave pin out")
        if operator.index(max_rounds) < 1:
            raise ValueError(f"max_rounds is {max_rounds}; it must be at least 1")
        self.tools = _tools_by_name(functions)
        self.on_text = on_text
        self._session = session
        self._max_rounds = max_rounds
        self._request = request.copy()
        self._request["tools"] = [tool.definition for tool in self.tools.values()]
        if on_text:
            self._request["stream"] = True
        self._rounds = 0
        self.calls: list[CallResult] = []

    def submit(self) -> Reply:
        reply = self._session.submit(**self._request)
        self._request["after_tool_results"] = True
        self._rounds += 1
        return reply

    def finish(self, completion: Completion) -> ToolRun:
        """For a reply without calls. The library leaves out a call that is cut short, and then nothing may be left."""
        if not completion.text:
            check_is_whole(completion)
        return ToolRun(completion, self.calls)

    def calls_to_run(self, completion: Completion) -> Iterator[_CheckedCall]:
        """Each must get its result through `answer` before the next is taken. Refused calls get theirs here."""
        if self._rounds > self._max_rounds:
            message = f"the model still calls tools after {self._max_rounds} replies with calls; raise max_rounds"
            raise MaxRoundsError(message, completion, self.calls)
        check_is_whole(completion)
        calls = [self._check(call) for call in completion.tool_calls]
        # The library does not tell which call broke its schema. Unless pydantic finds it, none is run.
        unplaced_fault = "" if any(call.fault for call in calls) else completion.schema_error
        for call in calls:
            if fault := call.fault or unplaced_fault:
                text = f"The call was not run, because of invalid arguments: {fault}"
                self._record(CallResult(call.id, call.tool.name, call.arguments, None, text, is_refused=True))
            else:
                yield call

    def _check(self, call: ToolCall) -> _CheckedCall:
        # The library's grammar allows no other names.
        tool = self.tools[call["function"]["name"]]
        written = call["function"]["arguments"]
        try:
            return _CheckedCall(call["id"], tool, tool._validate(written))
        except ValidationError as error:
            return _CheckedCall(call["id"], tool, json.loads(written), faults(error))

    def answer(self, call: _CheckedCall, result: object) -> None:
        self._record(CallResult(call.id, call.tool.name, call.arguments, result, _as_text(call.tool.name, result)))

    def _record(self, call: CallResult) -> None:
        self._session.add_message("tool", call.text)
        self.calls.append(call)

    def close(self) -> None:
        """Leaves no call without a result. Only the library knows which are open: a cancel may have come too late."""
        if self._rounds:
            with suppress(EngineError):  # The session may be closed, or busy with another's turn.
                self._session.answer_open_calls(_NOT_COMPLETED)


def run(loop: ToolLoop, timer: Timer) -> ToolRun:
    if running_loop() and any(inspect.iscoroutinefunction(tool.function) for tool in loop.tools.values()):
        raise TypeError("run_tools cannot wait for an async function inside an event loop; await async_run_tools")
    # The runner makes its event loop only if a function is async.
    with closing(loop), closing(asyncio.Runner()) as runner:

        def wait_for(value: object) -> object:
            if not inspect.isawaitable(value):
                return value
            return runner.run(asyncio.wait_for(value, timer.left()))

        while True:
            with loop.submit() as reply:
                for text in reply._texts(timer):
                    if loop.on_text:
                        wait_for(loop.on_text(text))
            completion = reply.result()
            if not completion.tool_calls:
                return loop.finish(completion)
            for call in loop.calls_to_run(completion):
                timer.check()
                loop.answer(call, wait_for(call.run()))


async def _awaited(value: object) -> object:
    return await value if inspect.isawaitable(value) else value


async def async_run(loop: ToolLoop) -> ToolRun:
    with closing(loop):
        while True:
            async with loop.submit() as reply:
                async for text in reply:
                    if loop.on_text:
                        await _awaited(loop.on_text(text))
            completion = reply.result()
            if not completion.tool_calls:
                return loop.finish(completion)
            for call in loop.calls_to_run(completion):
                await asyncio.sleep(0)  # A task that has been cancelled starts no further call.
                loop.answer(call, await _awaited(call.run()))
