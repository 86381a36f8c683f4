"""The schemas that pydantic writes for its common types are accepted, and it parses what the model replies."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, IntEnum
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
from pydantic import UUID4, AnyUrl, AwareDatetime, BaseModel, ConfigDict, EmailStr, Field, HttpUrl, PositiveInt
from servers import Server


class Colour(Enum):
    RED = "red"
    GREEN = "green"


class Level(IntEnum):
    LOW = 1
    HIGH = 2


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", regex_engine="python-re")


class Cat(Strict):
    kind: Literal["cat"]
    lives: int = 9


class Dog(Strict):
    kind: Literal["dog"]
    barks: bool


class Tree(Strict):
    children: list["Tree"] = Field(max_length=1)


# Each type, and what the model is asked for. Some of that does not fit, so the grammar has to mend it.
TYPES: list[tuple[Any, str]] = [
    (EmailStr, "ann@mill.org"),
    (UUID, "a UUID"),
    (UUID4, "a UUID"),
    (HttpUrl, '{"value": "https://mill.org"}'),
    (AnyUrl, "ftp://mill.org"),
    (datetime, "5 March 2024 at noon"),
    (AwareDatetime, "2024-03-05 09:30"),
    (date, "2023-02-29"),
    (time, "24:00"),
    (timedelta, "PT2H"),
    (Decimal, "19.99"),
    (Annotated[Decimal, Field(gt=0, multiple_of=Decimal("0.5"))], "2.5"),
    (IPv4Address, "10.0.0.300"),
    (IPv6Address, "::1"),
    (Path, "/tmp/a.txt"),
    (bytes, "abc"),
    (Colour, "blue"),
    (Level, "3"),
    (Literal["a", 1], "b"),
    (tuple[int, bool], "[1, 2, 3]"),
    (tuple[int, ...], "[1, 2]"),
    (set[int], "[1, 2]"),
    (frozenset[Colour], '["red", "red"]'),
    (dict[str, int], '{"a": 1}'),
    (dict[Colour, bool], '{"red": true}'),
    (int | None, "null"),
    (int | list[int], "[4]"),
    (Annotated[Cat | Dog, Field(discriminator="kind")], "a dog"),
    (Tree, "an empty tree"),
    (Annotated[str, Field(pattern=r"^(?=.*\d)(?=.*[A-Z])\w{4,8}$")], "secret"),
    (Annotated[str, Field(min_length=2, max_length=5)], "a long sentence"),
    (PositiveInt, "-3"),
    (int, "a very large number"),
    (Annotated[int, Field(ge=10, multiple_of=7)], "100"),
    (Annotated[float, Field(gt=0, lt=1)], "one third"),
    (Annotated[float, Field(multiple_of=0.25)], "1.3"),
]


def fault_of(server: Server, kind: Any, wish: str) -> str | None:
    model = pydantic.create_model("Answer", __base__=Strict, value=(kind, ...))
    body = {
        "messages": [{"role": "user", "content": f"Write as JSON: {wish}"}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": model.model_json_schema()}},
        "temperature": 0,
        "max_tokens": 100,
    }
    answer = server.ask("/v1/chat/completions", body)
    if answer.status != 200 or (choice := json.loads(answer.text)["choices"][0])["finish_reason"] != "stop":
        return f"{kind}: {answer.text}"
    try:
        model.model_validate_json(choice["message"]["content"])
    except pydantic.ValidationError as fault:
        return f"{kind}: {fault}"
    return None


def test_pydantic_parses_the_reply_for_each_common_type(server: Server) -> None:
    with ThreadPoolExecutor(8) as pool:
        faults = pool.map(lambda case: fault_of(server, *case), TYPES)
    assert not (found := [fault for fault in faults if fault]), "\n".join(found)


def test_a_reply_that_breaks_its_schema_is_no_plain_success(server: Server) -> None:
    schema = {"const": [1, 1], "uniqueItems": True}
    body = {
        "messages": [{"role": "user", "content": "Go."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
    }
    whole = json.loads(server.ask("/v1/chat/completions", body).text)
    *_, last, _, _ = server.ask("/v1/chat/completions", body | {"stream": True}).text.split("\n\n")
    assert whole["choices"][0]["message"]["content"] == "[1, 1]"
    for choice in (whole["choices"][0], json.loads(last.removeprefix("data: "))["choices"][0]):
        assert choice["finish_reason"] == "error" and "unique" in choice["schema_error"]
