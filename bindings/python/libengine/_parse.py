"""Checked values from replies."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from ._schema import faults, schema_of
from .types import Completion, Request

ReplyFault = Literal["cut", "mismatch", "invalid"]


class ReplyError(Exception):
    """A reply that cannot be used. `completion` has it, and `reason` tells why.

    It is "cut" before its end, a "mismatch" with its JSON Schema, or "invalid" by the checks of its Python type.
    """

    def __init__(self, message: str, reason: ReplyFault, completion: Completion) -> None:
        super().__init__(message, reason, completion)
        self.reason = reason
        self.completion = completion

    def __str__(self) -> str:
        return str(self.args[0])


def check_is_whole(completion: Completion) -> None:
    if completion.finish not in ("end_token", "schema_mismatch"):
        raise ReplyError(f"the reply was cut short, and ended with {completion.finish}", "cut", completion)


class Parser:
    """Makes the request for a value, and reads the value from the reply."""

    def __init__(self, shape: Any) -> None:
        if isinstance(shape, str):
            raise TypeError("parse takes a type or a schema first; give the prompt as user_message")
        if isinstance(shape, Mapping):
            self._adapter: TypeAdapter[Any] = TypeAdapter(Any)
            self._schema = dict(shape)
        else:
            self._adapter = shape if isinstance(shape, TypeAdapter) else TypeAdapter(shape)
            self._schema = schema_of(self._adapter)

    def request(self, given: Request) -> Request:
        if given.get("json_schema") is not None:
            raise TypeError("parse makes json_schema from its first argument, so leave json_schema out")
        request = given.copy()
        request["json_schema"] = self._schema
        # A session's tools would let the reply be a call, which has no value.
        request.setdefault("tool_choice", "none")
        return request

    def value(self, completion: Completion) -> Any:
        check_is_whole(completion)
        if completion.schema_error:
            raise ReplyError(f"the reply does not fit its schema: {completion.schema_error}", "mismatch", completion)
        if completion.tool_calls:
            raise ReplyError("the reply is a tool call, and not a value", "mismatch", completion)
        try:
            return self._adapter.validate_json(completion.text)
        except ValidationError as cause:
            raise ReplyError(f"the reply is not valid: {faults(cause)}", "invalid", completion) from cause
