"""Run by scripts/test-hosts on the installed wheel, with SmolLM2-135M and what transformers gives for it."""

import asyncio
import gc
import json
import logging
import os
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import libengine
from libengine import ChatMessage, Engine, EngineError, Request, ToolDefinition

MODEL = Path(os.environ["LIBENGINE_TEST_MODEL"])
REFERENCE = json.loads(Path(os.environ["LIBENGINE_TEST_REFERENCE"]).read_text("utf-8"))
QUESTION: dict[str, Any] = {"messages": REFERENCE["messages"], "temperature": 0}
ENDLESS: Request = {"prompt": "Once upon a time", "ignore_eos": True}


class EngineTest(unittest.TestCase):
    engine: Engine

    @classmethod
    def setUpClass(cls) -> None:
        cls.engine = cls.enterClassContext(Engine(model=MODEL))

    def test_a_completion_matches_transformers(self) -> None:
        done = self.engine.generate(**QUESTION, logprobs=True)
        self.assertEqual((done.text, done.tokens, done.finish), (REFERENCE["text"], REFERENCE["tokens"], "end_token"))
        self.assertEqual(done.prompt_tokens, REFERENCE["prompt_tokens"])
        for ours, theirs in zip(done.logprobs, REFERENCE["logprobs"], strict=True):
            self.assertAlmostEqual(ours, theirs, delta=0.1)

    def test_threads_each_stream_their_own_reply(self) -> None:
        def streamed(count: int) -> list[str]:
            return list(self.engine.stream(**QUESTION, max_tokens=count))

        with ThreadPoolExecutor(7) as pool:
            for count, pieces in enumerate(pool.map(streamed, range(1, 8)), 1):
                self.assertEqual(pieces, [self.engine.detokenize([token]) for token in REFERENCE["tokens"][:count]])
        self.assertEqual(list(self.engine.submit(**QUESTION)), [REFERENCE["text"]])

    def test_tasks_wait_stream_and_cancel(self) -> None:
        async def run() -> None:
            self.assertEqual((await self.engine.submit(**QUESTION)).text, REFERENCE["text"])
            self.assertEqual("".join([text async for text in self.engine.stream(**QUESTION)]), REFERENCE["text"])
            endless = self.engine.submit(**ENDLESS)
            with self.assertRaises(TimeoutError):
                await asyncio.wait_for(endless, 0.01)
            self.assertEqual((await endless).finish, "cancelled")

        asyncio.run(run())

    def test_leaving_a_loop_cancels_and_frees_the_session(self) -> None:
        with self.engine.session() as session:
            for _ in session.stream(**QUESTION, ignore_eos=True):
                break
            self.assertEqual(session.generate(**QUESTION).text, REFERENCE["text"])

    def test_leaving_async_with_cancels_and_frees_the_session(self) -> None:
        async def run() -> None:
            with self.engine.session() as session:
                async with session.stream(**QUESTION, ignore_eos=True) as reply:
                    async for _ in reply:
                        break
                self.assertTrue(reply.done())
                self.assertEqual((await session.submit(**QUESTION)).text, REFERENCE["text"])

        asyncio.run(run())

    def test_sessions_fork_rewind_and_restore(self) -> None:
        with self.engine.session() as session, tempfile.TemporaryDirectory() as folder:
            session.generate(**QUESTION)
            session.save_file(path := Path(folder, "模型 é"))
            history = [*REFERENCE["messages"], {"role": "assistant", "content": REFERENCE["text"]}]
            restore = self.engine.restore_session
            for copy in (session.fork(), restore(session.save(with_kv=True)), restore(path)):
                with copy:
                    self.assertEqual(copy.info().messages, history)
                    copy.rewind(0)
                    self.assertEqual(copy.info().turns, 0)
        self.assertEqual(self.engine.stats().sessions, 0)

    def test_dialogue_is_interrupted_edited_and_saved_together(self) -> None:
        with self.engine.session(system_message="Be rude.", temperature=0, max_tokens=3) as mara:
            reply = mara.stream(user_message="Who goes there?", max_tokens=500, ignore_eos=True)
            mara.interrupt("A fr🐉")
            self.assertEqual((reply.result().finish, mara.message(-1).text), ("cancelled", "A fr🐉"))
            mara.set_system_message("Be kind.")
            mara.set_state_message("It is dusk.")
            mara.add_message("user", "Boo.")
            mara.edit_message(-1, "Bah.")
            mara.remove_messages(1, 2)
            history: list[ChatMessage] = [
                {"role": "system", "content": "Be kind."},
                {"role": "user", "content": "Bah."},
            ]
            whole = self.engine.generate(messages=history, state_message="It is dusk.", temperature=0, max_tokens=3)
            self.assertEqual(mara.generate().tokens, whole.tokens)
            with self.assertRaisesRegex(EngineError, "no message 3"):
                mara.message(3)
            with self.engine.session() as other, tempfile.TemporaryDirectory() as folder:
                other.set_messages(history)
                saved = self.engine.save_sessions([mara, other], with_kv=True).result().saved
                self.engine.save_sessions([other], path := Path(folder, "模型 é")).result()

                async def from_file() -> list[libengine.Session]:
                    return await self.engine.restore_sessions(path)

                restored = self.engine.restore_sessions(saved).result() + asyncio.run(from_file())
        self.assertEqual([each.status().message_count for each in restored], [3, 2, 2])
        self.assertEqual(restored[0].generate(regenerate=True).tokens, whole.tokens)
        for each in restored:
            each.close()

    def test_text_and_lists_cross_whole(self) -> None:
        for text in ("", "a\0b 🐉 안녕"):
            self.assertEqual(self.engine.detokenize(self.engine.tokenize(text)), text)
        for stop in ("Paris", ["🐉", "Paris"]):
            done = self.engine.generate(tokens=REFERENCE["prompt_tokens"], temperature=0, stop=stop)
            self.assertEqual((done.text, done.finish), ("The capital of France is ", "stop_string"))
        embedding = self.engine.generate(prompt="ferry", pooling="mean").embedding
        self.assertEqual(len(embedding), 576)
        self.assertAlmostEqual(sum(value * value for value in embedding), 1, places=4)

    def test_a_reranker_scores_documents(self) -> None:
        """The scores are transformers', from tests/fixtures/minilm.json."""
        documents = ["Mara lost a silver ring at the spring fair.", "The miller owes the innkeeper twelve coins."]
        with Engine(model=os.environ["LIBENGINE_TEST_RERANKER"]) as reranker:
            self.assertEqual(reranker.info().model_kind, "reranker")
            done = reranker.generate(prompt="Who is in debt?", documents=documents, truncate=True)
        self.assertEqual([round(score, 1) for score in done.relevance], [-11.2, -6.5])

    def test_constraints_tools_and_scores_cross(self) -> None:
        city = {"city": {"enum": ["Paris"]}}
        schema = {"type": "object", "properties": city, "required": ["city"], "additionalProperties": False}
        self.assertEqual(json.loads(self.engine.generate(**QUESTION, json_schema=schema).text), {"city": "Paris"})
        self.assertIn(self.engine.generate(**QUESTION, choices=["🐉", "안녕"]).text, ["🐉", "안녕"])
        tools: list[ToolDefinition] = [{"type": "function", "function": {"name": "visit", "parameters": schema}}]
        done = self.engine.generate(**QUESTION, tools=tools, tool_choice="required", parallel_tool_calls=False)
        self.assertEqual([call["function"]["name"] for call in done.tool_calls], ["visit"])
        self.assertEqual((done.tool_names, json.loads(done.tool_arguments[0])), (["visit"], {"city": "Paris"}))
        calling = self.engine.submit(**QUESTION, tools=tools, tool_name="visit", stream_tool_calls=True)
        streamed = "".join(piece.text for piece in calling.pieces() if piece.call and piece.call.name == "visit")
        self.assertEqual(([streamed], list(calling)), (calling.result().tool_arguments, []))
        scores = self.engine.generate(**QUESTION, continuations=["No", REFERENCE["text"]]).scores
        self.assertAlmostEqual(scores[1], sum(REFERENCE["logprobs"][:-1]), delta=0.2)

    def test_a_mismatch_crosses_and_a_models_class_is_converted(self) -> None:
        twice = {"items": {"const": 1}, "minItems": 2, "maxItems": 2, "contains": True, "maxContains": 1}
        done = self.engine.generate(**QUESTION, json_schema={"type": "array", **twice})
        self.assertEqual((done.finish, done.schema_error[:13]), ("schema_mismatch", "json_schema: "))

        class Model:
            @staticmethod
            def model_json_schema() -> object:
                return {"properties": {"n": {"const": 7}}, "required": ["n"], "maxProperties": 1, "type": "object"}

        self.assertEqual(self.engine.generate(**QUESTION, json_schema=Model).text, '{"n": 7}')
        tools: list[ToolDefinition] = [{"type": "function", "function": {"name": "count", "parameters": Model}}]
        self.assertEqual(self.engine.generate(**QUESTION, tools=tools, tool_name="count").tool_arguments, ['{"n": 7}'])

    def test_biases_alternatives_and_several_replies_cross(self) -> None:
        done = self.engine.generate(**QUESTION, top_logprobs=3, speculation="lookup")
        self.assertEqual([(len(row), row[0]) for row in done.top_tokens], [(3, token) for token in REFERENCE["tokens"]])
        biased = self.engine.generate(**QUESTION, max_tokens=1, logit_bias={REFERENCE["tokens"][0]: float("-inf")})
        self.assertEqual(biased.tokens, [done.top_tokens[0][1]])
        reply = self.engine.stream(prompt="Once", n=3, seed=1, max_tokens=6, ignore_eos=True)
        texts = [each.text for each in (reply.result(), *reply.result().others)]
        self.assertEqual(["".join(piece.text for piece in reply.pieces() if piece.reply == i) for i in range(3)], texts)
        self.assertEqual("".join(reply), texts[0])

    def test_banned_phrases_and_stop_tokens_cross(self) -> None:
        filtered = self.engine.generate(**QUESTION, max_tokens=12, banned_phrases=["rome", "PARIS"]).text
        self.assertTrue(filtered.startswith("The capital of France is ") and "Paris" not in filtered, filtered)
        stopped = self.engine.generate(**QUESTION, stop_token_ids=REFERENCE["tokens"][1:2], max_reasoning_tokens=0)
        self.assertEqual(stopped.text, "The")

    def test_bad_settings_are_named(self) -> None:
        cases: list[tuple[type[Exception], dict[str, Any]]] = [
            (TypeError, {"max_token": 1}),
            (TypeError, {"max_tokens": 1.5}),
            (TypeError, {"system_message": 7}),
            (OverflowError, {"max_tokens": -1}),
            (ValueError, {"pooling": "median"}),
            (EngineError, {"temperature": -2}),
        ]
        for error, setting in cases:
            with self.assertRaisesRegex(error, next(iter(setting))):
                self.engine.submit(prompt="Hi", **setting)

    def test_failures_carry_their_kind(self) -> None:
        for code, fails in (
            ("invalid_argument", lambda: list(self.engine.stream(messages='[{"role": 7}]'))),
            ("io", lambda: Engine(model="no-such-model")),
            ("bad_file", lambda: Engine(model_bytes=b"GGUF\3\0\0\0")),
            ("bad_file", lambda: self.engine.load_adapter(b"GGUF\3\0\0\0")),
            ("out_of_memory", lambda: self.engine.set_budget(ram_bytes=1)),
        ):
            with self.assertRaises(EngineError) as caught:
                fails()
            self.assertEqual(caught.exception.code, code)

    def test_the_model_is_described(self) -> None:
        info = self.engine.info()
        self.assertEqual((info.architecture, info.layers, info.has_chat_template), ("llama", 30, True))
        self.assertEqual(libengine.plan(model=MODEL, slots=3, host_layers="cpu").slots, 3)


class LifetimeTest(unittest.TestCase):
    def test_a_host_can_step_and_closing_ends_what_is_left(self) -> None:
        shares: list[float] = []
        with self.assertLogs("libengine", logging.INFO):
            engine = Engine(model=MODEL, background_duty_percent=0, on_progress=shares.append)
        self.assertEqual(shares[-1], 1)
        reply = engine.submit(**QUESTION)
        self.assertEqual(reply.status().state, "pending")
        while engine.step(2000):
            pass
        self.assertEqual(reply.result().text, REFERENCE["text"])
        unfinished = engine.submit(**ENDLESS)
        engine.close()
        self.assertRaisesRegex(EngineError, "closed", unfinished.result)

    def test_a_forgotten_engine_finishes_its_work_and_goes(self) -> None:
        reply = Engine(model=MODEL).submit(**QUESTION)
        dispatcher = reply._engine._dispatcher
        gc.collect()
        self.assertEqual(reply.result().text, REFERENCE["text"])
        del reply
        dispatcher.join(300)
        self.assertFalse(dispatcher.is_alive())

    def test_a_program_exits_quietly_in_the_middle_of_a_reply(self) -> None:
        code = f"import libengine; text = iter(libengine.Engine(model={str(MODEL)!r}).stream(**{ENDLESS})); next(text)"
        ended = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=300, check=True)
        self.assertEqual(ended.stdout + ended.stderr, b"")
