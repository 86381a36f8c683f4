"""Messages, tools and calls. They are plain dictionaries in the OpenAI shape."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, TypedDict

# A JSON Schema, or the class of a pydantic model.
JsonSchema = Mapping[str, Any] | type


class FunctionDefinition(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[JsonSchema]


class ToolDefinition(TypedDict):
    type: Literal["function"]
    function: FunctionDefinition


class FunctionCall(TypedDict):
    name: str
    # A JSON object, as text.
    arguments: str


class ToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: FunctionCall


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ChatMessage(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | Sequence[TextPart] | None]
    # In the assistant's messages.
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[Sequence[ToolCall]]
    # In a tool's message: the call that it answers, and the tool's name.
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
