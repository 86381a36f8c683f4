"""A Python function as a tool."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, create_model

from ._schema import schema_of
from .chat import ToolDefinition


class Tool:
    """A function that a model may call. Its annotations give the schema, and its docstring the description.

    `run_tools` takes functions as they are; wrap one in this to give it another name or description. Arguments that
    `functools.partial` has bound are hidden from the model.
    """

    def __init__(
        self, function: Callable[..., object], *, name: str | None = None, description: str | None = None
    ) -> None:
        if not callable(function):
            raise TypeError(f"a tool must be a function, not {type(function).__name__}")
        named = function.func if isinstance(function, functools.partial) else function
        self.function = function
        self.name: str = name or getattr(named, "__name__", type(named).__name__)
        try:
            self._signature = _open_signature(function)
            self._adapter = _arguments_adapter(self._signature, named.__module__)
            parameters = schema_of(self._adapter)
        except (NameError, TypeError, ValueError, PydanticUserError) as cause:
            raise TypeError(f"{self.name} cannot be a tool: {cause}") from cause
        parameters.pop("title", None)
        # As a request's `tools` takes it.
        self.definition: ToolDefinition = {
            "type": "function",
            "function": {
                "name": self.name,
                "description": description or inspect.getdoc(named) or "",
                "parameters": parameters,
            },
        }

    def _validate(self, arguments_json: str) -> dict[str, Any]:
        values = (value for _, value in self._adapter.validate_json(arguments_json))
        return dict(zip(self._signature.parameters, values, strict=True))

    def _call(self, arguments: dict[str, Any]) -> object:
        bound = self._signature.bind_partial()
        bound.arguments.update(arguments)
        return self.function(*bound.args, **bound.kwargs)


def _open_signature(function: Callable[..., object]) -> inspect.Signature:
    """The parameters that the model fills in."""
    signature = inspect.signature(function, eval_str=True)
    bound = function.keywords if isinstance(function, functools.partial) else {}
    return signature.replace(parameters=[each for each in signature.parameters.values() if each.name not in bound])


def _arguments_adapter(signature: inspect.Signature, module: str) -> TypeAdapter[Any]:
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(signature.parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"a model cannot fill in {parameter}")
        if parameter.annotation is parameter.empty:
            raise TypeError(f"its parameter {parameter.name} needs a type annotation")
        # The true name is an alias, since pydantic reserves some names, such as `schema` and `_id`.
        annotation = Annotated[parameter.annotation, Field(alias=parameter.name)]  # type: ignore[name-defined]
        fields[f"argument_{index}"] = (annotation, ... if parameter.default is parameter.empty else parameter.default)
    return TypeAdapter(create_model("Arguments", __config__=ConfigDict(extra="forbid"), __module__=module, **fields))
