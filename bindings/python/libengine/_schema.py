"""The JSON Schema that a reply is held to, from a Python type."""

from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema


class _SchemaWriter(GenerateJsonSchema):
    def render_warning_message(self, kind: Any, detail: str) -> None:
        """A default that JSON cannot hold is left out of the schema, with no warning."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        """A title only repeats the field's name, and would lengthen every prompt that has tools."""
        return False

    def model_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> dict[str, Any]:
        return _closed(super().typed_dict_schema(schema))


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Otherwise a model could go on inventing properties, which pydantic would only throw away."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    return schema


def schema_of(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    return dict(adapter.json_schema(schema_generator=_SchemaWriter))


def faults(error: ValidationError) -> str:
    """One line, without the links and type names of pydantic's own text, as a model may have to read it."""
    described = []
    for fault in error.errors():
        place = ".".join(map(str, fault["loc"]))
        described.append(f"{place}: {fault['msg']}" if place else fault["msg"])
    return "; ".join(described)
