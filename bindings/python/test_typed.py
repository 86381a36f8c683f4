"""`parse` and `run_tools`. The model is that of bindings/tiny_gguf.py, and constraints decide what it writes."""

import asyncio
import enum
import functools
import math
import os
import pickle
import time
import unittest
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal

from libengine import Engine, MaxRoundsError, ReplyError, Request, Session, Tool
from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

TEMPLATE = (
    "{{ mood }}{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.role }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
END = 2
NOT_COMPLETED = "The call was not completed."


def token(character: str) -> int:
    return 3 + ord(character)


# A reply is either one call or "done", and the bias on its first letter decides which.
ASK: Request = {"user_message": "Go", "temperature": 0, "choices": ["done"], "parallel_tool_calls": False}
CALL_ONCE: Request = {**ASK, "tool_choice": "required", "logit_bias": {token("d"): 100}}
KEEP_CALLING: Request = {**ASK, "logit_bias": {token("d"): -math.inf}}
# Calls follow each other until `max_tokens`.
ENDLESS_CALLS: Request = {**KEEP_CALLING, "parallel_tool_calls": True, "logit_bias": {token("d"): -100, END: -100}}


class Mood(enum.Enum):
    CALM = "calm"


class Guard(BaseModel):
    mood: Mood
    age: Annotated[int, Field(ge=40, le=40)]


@dataclass
class Gate:
    guard: Guard


def refuse(_: object) -> None:
    raise ValueError("not on a Sunday")


Refused = Annotated[Literal[7], AfterValidator(refuse)]
# The grammar cannot hold a reply to `maxContains`, and pydantic knows nothing of it.
TWICE = {"items": {"const": 1}, "minItems": 2, "maxItems": 2, "contains": True, "maxContains": 1}
Mismatched = Annotated[list[int], Field(json_schema_extra=TWICE)]


def rest(hours: Literal[7]) -> str:
    """Rests for some hours."""
    return f"slept {hours}"


def results(session: Session) -> list[object]:
    return [message["content"] for message in session.info().messages if message["role"] == "tool"]


class TinyTest(unittest.TestCase):
    def setUp(self) -> None:
        self.engine = self.enterContext(
            Engine(model=os.environ["LIBENGINE_TEST_GGUF"], chat_template=TEMPLATE, threads=1)
        )
        self.session = self.enterContext(self.engine.session())


class ParseTest(TinyTest):
    def failure(self, shape: object, max_tokens: int | None = None) -> ReplyError:
        with self.assertRaises(ReplyError) as raised:
            self.engine.parse(shape, user_message="Go", max_tokens=max_tokens)
        return raised.exception

    def test_models_other_types_adapters_and_schemas_give_values(self) -> None:
        guard = Guard(mood=Mood.CALM, age=40)
        cases: list[tuple[object, object]] = [
            (Guard, guard),
            (Gate, Gate(guard)),
            (tuple[Mood, Literal[1]], (Mood.CALM, 1)),
            (Literal["🐉"], "🐉"),
            (TypeAdapter(Mood), Mood.CALM),
            ({"const": [1, None]}, [1, None]),
        ]
        for shape, expected in cases:
            self.assertEqual(self.engine.parse(shape, user_message="Go"), expected)
        self.assertEqual(asyncio.run(self.engine.async_parse(Guard, user_message="Go")), guard)

    def test_a_session_with_tools_gives_a_value_and_keeps_the_turn(self) -> None:
        self.session.configure(tools=[Tool(rest).definition], tool_choice="required")
        self.assertEqual(self.session.parse(Guard, user_message="Go").age, 40)
        self.assertEqual(self.session.message(-1).text, '{"mood": "calm", "age": 40}')

    def test_a_cut_reply_is_an_error_even_if_it_would_parse(self) -> None:
        error = self.failure(Annotated[int, Field(ge=1, le=999)], max_tokens=1)
        self.assertEqual((error.reason, error.completion.finish), ("cut", "max_tokens"))
        self.assertTrue(error.completion.text.isdigit())
        self.assertEqual(pickle.loads(pickle.dumps(error)).completion, error.completion)

    def test_a_mismatch_and_a_failed_validator_say_why(self) -> None:
        error = self.failure(Mismatched)
        self.assertEqual((error.reason, error.completion.text), ("mismatch", "[1, 1]"))
        self.assertIn(error.completion.schema_error, str(error))
        error = self.failure(Refused)
        self.assertEqual((error.reason, type(error.__cause__)), ("invalid", ValidationError))
        self.assertIn("not on a Sunday", str(error))

    def test_misuse_is_named(self) -> None:
        self.assertRaisesRegex(TypeError, "user_message", self.engine.parse, "How is the guard?")
        self.assertRaisesRegex(TypeError, "json_schema", self.engine.parse, Guard, json_schema={"const": 1})


class ToolTest(unittest.TestCase):
    def test_the_definition_comes_from_the_signature(self) -> None:
        def travel(world: object, schema: "Annotated[str, Field(description='Where')]", _days: int = 2) -> None:
            """Walks somewhere."""

        parameters = {
            "type": "object",
            "properties": {
                "schema": {"type": "string", "description": "Where"},
                "_days": {"type": "integer", "default": 2},
            },
            "required": ["schema"],
            "additionalProperties": False,
        }
        expected = {"name": "travel", "description": "Walks somewhere.", "parameters": parameters}
        for bound in (functools.partial(travel, None), functools.partial(travel, world=None)):
            self.assertEqual(Tool(bound).definition, {"type": "function", "function": expected})
        renamed = Tool(rest, name="nap", description="Naps.").definition["function"]
        self.assertEqual((renamed["name"], renamed["description"]), ("nap", "Naps."))

    def test_a_function_that_cannot_be_a_tool_is_named(self) -> None:
        def many(*names: str) -> None: ...

        def opaque(thing: unittest.TestCase) -> None: ...

        cases: list[tuple[Any, str]] = [
            (lambda hours: None, "hours needs a type annotation"),
            (many, r"many cannot be a tool.*\*names"),
            (opaque, "opaque cannot be a tool"),
            ({"type": "function"}, "must be a function"),
        ]
        for function, message in cases:
            self.assertRaisesRegex(TypeError, message, Tool, function)


class RunToolsTest(TinyTest):
    def assert_usable(self, expected_results: list[str]) -> None:
        self.assertEqual(results(self.session), expected_results)
        calls = sum(len(message.get("tool_calls", [])) for message in self.session.info().messages)
        self.assertEqual(calls, len(expected_results))
        self.assertEqual(self.session.generate(user_message="And?", choices=["ok"]).text, "ok")

    def test_a_forced_call_is_run_and_then_the_model_answers(self) -> None:
        texts: list[str] = []
        run = self.session.run_tools([rest], on_text=texts.append, **CALL_ONCE)
        self.assertEqual((run.text, "".join(texts), run.completion.finish), ("done", "done", "end_token"))
        self.assertEqual([(c.name, c.arguments, c.result) for c in run.calls], [("rest", {"hours": 7}, "slept 7")])
        messages = self.session.info().messages
        self.assertEqual([message["role"] for message in messages], ["user", "assistant", "tool", "assistant"])
        self.assertEqual((messages[2]["tool_call_id"], messages[2]["content"]), (run.calls[0].id, "slept 7"))

    def test_arguments_are_typed_and_results_are_json(self) -> None:
        def post(guard: Guard, /, *, mood: Mood) -> object:
            return {"guard": guard, "same": guard.mood is mood, "on": date(2020, 1, 2), "é": math.nan}

        request: Request = {**CALL_ONCE, "tool_name": "post"}
        (call,) = self.engine.run_tools([rest, post], **request).calls
        self.assertEqual(call.text, '{"guard":{"mood":"calm","age":40},"same":true,"on":"2020-01-02","é":null}')
        self.assertEqual(self.engine.stats().sessions, 1)

    def test_a_chats_variables_hold_for_every_reply(self) -> None:
        chat = {"messages": [{"role": "user", "content": "Go"}], "mood": "GRIM"}
        run = self.engine.run_tools([rest], **(CALL_ONCE | {"user_message": None, "messages": chat}))
        prompt = self.engine.detokenize(run.completion.prompt_tokens)
        self.assertEqual([prompt.count(part) for part in ("GRIM", "Go", "slept")], [1, 1, 1])

    def test_invalid_arguments_go_back_to_the_model(self) -> None:
        def by_pydantic(day: Refused) -> None:
            self.fail("it was run")

        def by_the_library(ones: Mismatched) -> None:
            self.fail("it was run")

        cases: list[tuple[Callable[..., None], str]] = [(by_pydantic, "day:.*Sunday"), (by_the_library, "/ones")]
        for function, fault in cases:
            run = self.engine.run_tools([function], **CALL_ONCE)
            self.assertEqual((run.text, run.calls[0].is_refused), ("done", True))
            self.assertRegex(self.engine.detokenize(run.completion.prompt_tokens), fault)

    def test_max_rounds_is_an_error_with_the_calls(self) -> None:
        with self.assertRaisesRegex(MaxRoundsError, "2 replies") as raised:
            self.session.run_tools([rest], max_rounds=2, **KEEP_CALLING)
        self.assertEqual([call.result for call in raised.exception.calls], ["slept 7"] * 2)
        self.assert_usable(["slept 7", "slept 7", NOT_COMPLETED])

    def test_a_call_that_is_cut_short_is_an_error(self) -> None:
        with self.assertRaisesRegex(ReplyError, "cut short"):
            self.session.run_tools([rest], user_message="Late", tool_name="rest", max_tokens=3)
        self.assertRaisesRegex(TypeError, "leave pin out", self.session.run_tools, [rest], user_message="Hi", pin=True)

    def test_the_calls_of_a_cut_reply_are_not_run(self) -> None:
        with self.assertRaises(ReplyError) as raised:
            self.session.run_tools([rest], **(ENDLESS_CALLS | {"max_tokens": 170}))
        self.assertEqual((raised.exception.reason, raised.exception.completion.tool_names), ("cut", ["rest"] * 2))
        self.assert_usable([NOT_COMPLETED] * 2)

    def test_calls_run_in_order_and_an_exception_ends_them(self) -> None:
        secret = KeyboardInterrupt("secret")
        outcomes = ["first"]

        def act() -> str:
            if not outcomes:
                raise secret
            return outcomes.pop()

        # The end token is held back until there are three calls, and is then taken at once.
        three_calls: Request = {**ENDLESS_CALLS, "min_tokens": 150, "logit_bias": {token("d"): -100, END: 100}}
        with self.assertRaises(KeyboardInterrupt) as raised:
            self.session.run_tools([act], **three_calls)
        self.assertIs(raised.exception, secret)
        self.assert_usable(["first", NOT_COMPLETED, NOT_COMPLETED])

    def test_a_result_that_is_no_json_is_named(self) -> None:
        def look() -> object:
            return object()

        self.assertRaisesRegex(TypeError, "result of look", self.session.run_tools, [look], **CALL_ONCE)
        self.assert_usable([NOT_COMPLETED])

    def test_a_timeout_cancels_the_reply(self) -> None:
        self.engine.pause()
        self.assertRaises(TimeoutError, self.session.run_tools, [rest], timeout=0.01, **CALL_ONCE)
        self.engine.resume()
        self.assert_usable([])

    def test_async_functions_run_with_and_without_an_event_loop(self) -> None:
        async def nap(hours: Literal[7]) -> int:
            await asyncio.sleep(0)
            return hours

        async def run() -> None:
            texts: asyncio.Queue[str] = asyncio.Queue()
            for function, text in ((nap, "7"), (rest, "slept 7")):
                done = await self.engine.async_run_tools([function], on_text=texts.put, **CALL_ONCE)
                self.assertEqual((done.calls[0].text, done.text), (text, "done"))
            self.assertEqual("".join(texts.get_nowait() for _ in range(texts.qsize())), "donedone")
            self.assertRaisesRegex(TypeError, "async_run_tools", self.engine.run_tools, [nap], **CALL_ONCE)

        self.assertEqual(self.engine.run_tools([nap], **CALL_ONCE).calls[0].result, 7)
        asyncio.run(run())
        self.assertEqual(self.engine.stats().sessions, 1)

    def test_a_task_is_cancelled_in_a_function_and_in_a_later_reply(self) -> None:
        async def run(hangs: bool) -> None:
            called = asyncio.Event()

            async def act() -> str:
                called.set()
                if hangs:
                    await asyncio.Event().wait()
                self.engine.pause()
                return "acted"

            task = asyncio.create_task(self.session.async_run_tools([act], **CALL_ONCE))
            await called.wait()
            task.cancel()
            with self.assertRaises(asyncio.CancelledError):
                await task
            self.engine.resume()

        asyncio.run(run(hangs=True))
        asyncio.run(run(hangs=False))
        self.assert_usable([NOT_COMPLETED, "acted"])

    def test_a_cancel_that_comes_after_the_replys_end_leaves_no_open_call(self) -> None:
        async def run() -> None:
            task = asyncio.create_task(self.session.async_run_tools([rest], **CALL_ONCE))
            await asyncio.sleep(0)
            block_until(lambda: self.session.status().turns == 1)
            task.cancel()
            await asyncio.wait([task])

        def block_until(is_true: Callable[[], bool]) -> None:
            while not is_true():
                time.sleep(0.001)

        asyncio.run(run())
        self.assert_usable([NOT_COMPLETED])

    def test_misuse_is_named_and_changes_nothing(self) -> None:
        run_tools = self.session.run_tools
        self.assertRaisesRegex(ValueError, "two tools are named rest", run_tools, [rest, rest], **ASK)
        self.assertRaisesRegex(ValueError, "at least one", run_tools, [], **ASK)
        self.assertRaisesRegex(ValueError, "max_rounds", run_tools, [rest], max_rounds=0, **ASK)
        self.assertRaisesRegex(TypeError, "list of functions", run_tools, rest, **ASK)
        self.assertRaisesRegex(TypeError, "leave tools out", run_tools, [rest], tools=[], **ASK)
        self.assertEqual(self.session.info().messages, [])
