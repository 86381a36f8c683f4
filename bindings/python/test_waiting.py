"""Timeouts, durations, futures and async loads, on the model of bindings/tiny_gguf.py. A paused engine never answers."""

import asyncio
import gc
import io
import math
import os
import queue
import threading
import unittest
import weakref
from concurrent import futures
from datetime import timedelta
from pathlib import Path
from typing import Any

from libengine import Engine, EngineError, Reply, Request, Workers

GGUF = Path(os.environ["LIBENGINE_TEST_GGUF"])
REQUEST: Request = {"tokens": [1, 50, 60], "max_tokens": 8, "ignore_eos": True, "seed": 1}
FAILING: Request = {"messages": '[{"role": 7}]'}


class WaitingTest(unittest.TestCase):
    def setUp(self) -> None:
        self.engine = self.enterContext(Engine(model=GGUF, threads=1))

    def submit_three(self) -> list[Reply]:
        return [self.engine.submit(tokens=[1], max_tokens=count, ignore_eos=True) for count in (1, 2, 3)]

    def test_a_timeout_of_result_leaves_the_request_running(self) -> None:
        self.engine.pause()
        reply = self.engine.submit(**REQUEST)
        self.assertRaisesRegex(TimeoutError, "0.01 s", reply.result, 0.01)
        self.assertRaises(TimeoutError, reply.exception, timedelta(0))
        self.engine.resume()
        self.assertEqual(reply.result(math.inf).finish, "max_tokens")

    def test_other_timeouts_and_leaving_with_cancel_it(self) -> None:
        self.engine.pause()
        with self.engine.session() as session:
            self.assertRaises(TimeoutError, session.generate, timeout=timedelta(milliseconds=1), **REQUEST)
            self.assertRaises(TimeoutError, list, session.stream(**REQUEST).pieces(timeout=0))
            with session.submit(**REQUEST) as reply:
                pass
            self.assertEqual((reply.result(0).finish, self.engine.stats().requests_cancelled), ("cancelled", 3))

    def test_durations_are_seconds_or_timedeltas(self) -> None:
        with Engine(model=GGUF, background_duty_percent=0, time_slice=timedelta(seconds=1), ageing=2.5) as engine:
            # Read as microseconds, 600 would have run out by the first step.
            deadlines = (600, timedelta(hours=1), math.inf, 0.001)
            replies = [engine.submit(**(REQUEST | {"deadline": each})) for each in deadlines]
            threading.Event().wait(0.01)
            while engine.step(budget=0.002):
                pass
            self.assertEqual([reply.result().finish for reply in replies], ["max_tokens"] * 3 + ["deadline"])
        done = replies[0].result()
        self.assertEqual(done.total_time / timedelta(microseconds=1), done.total_us)
        self.assertGreater(done.first_token_time, timedelta(milliseconds=9))

    def test_bad_durations_are_named(self) -> None:
        cases: list[tuple[type[Exception], dict[str, Any]]] = [
            (ValueError, {"deadline": -1}),
            (ValueError, {"deadline": math.nan}),
            (TypeError, {"deadline": "1s"}),
            (TypeError, {"deadline": 1, "deadline_us": 1}),
            (TypeError, {"timeout": "1s"}),
        ]
        for error, settings in cases:
            self.assertRaisesRegex(error, next(iter(settings)), self.engine.generate, **REQUEST, **settings)

    def test_replies_are_concurrent_futures(self) -> None:
        self.engine.pause()
        replies = self.submit_three()
        failing = self.engine.submit(**FAILING)
        first = futures.wait([*replies, failing], return_when=futures.FIRST_EXCEPTION)
        self.assertEqual((first.done, first.not_done), ({failing}, set(replies)))
        self.assertIsInstance(failing.exception(), EngineError)
        self.engine.resume()
        self.assertEqual(sorted(len(reply.result().tokens) for reply in futures.as_completed(replies)), [1, 2, 3])

    def test_a_done_callback_can_read_its_reply_but_not_wait_for_another(self) -> None:
        seen: queue.SimpleQueue[object] = queue.SimpleQueue()

        def on_done(_: object) -> None:
            seen.put("".join(reply) == reply.result().text)
            try:
                self.engine.generate(**REQUEST)
            except RuntimeError as error:
                seen.put(str(error))

        self.engine.pause()
        reply = self.engine.stream(**REQUEST)
        reply.add_done_callback(on_done)
        self.engine.resume()
        self.assertIs(seen.get(timeout=300), True)
        self.assertIn("callback cannot wait", str(seen.get(timeout=300)))

    def test_replies_work_with_asyncio(self) -> None:
        async def run() -> None:
            self.assertEqual([len(done.tokens) for done in await asyncio.gather(*self.submit_three())], [1, 2, 3])
            counts = [len((await each).tokens) for each in asyncio.as_completed(self.submit_three())]
            self.assertEqual(sorted(counts), [1, 2, 3])

            self.engine.pause()
            replies: list[Any] = self.submit_three()
            self.assertEqual(await asyncio.wait(replies, timeout=0.01), (set(), set(replies)))
            replies[0].cancel()
            done, _ = await asyncio.wait(replies, return_when=asyncio.FIRST_COMPLETED)
            self.assertEqual(done, {replies[0]})
            asyncio.wrap_future(replies[1]).cancel()
            self.assertEqual((await replies[1]).finish, "cancelled")
            self.engine.resume()
            self.assertEqual((await asyncio.wait_for(replies[2], 300)).finish, "max_tokens")
            with self.assertRaises(EngineError):
                await self.engine.submit(**FAILING)

        # In debug mode, asyncio refuses calls from other threads.
        asyncio.run(run(), debug=True)


class LoadTest(unittest.TestCase):
    def test_an_async_load_and_async_with(self) -> None:
        async def run() -> None:
            shares: list[float] = []
            async with (
                Workers(threads=1) as workers,
                await Engine.async_load(model=GGUF, workers=workers, on_progress=shares.append) as engine,
            ):
                async with engine.session() as session:
                    self.assertEqual(len((await session.submit(**REQUEST)).tokens), 8)
                self.assertEqual((engine.stats().sessions, shares[-1]), (0, 1))
            self.assertRaisesRegex(EngineError, "destroyed", engine.stats)
            with self.assertRaises(EngineError):
                await Engine.async_load(model_bytes=b"GGUF\3\0\0\0")

        asyncio.run(run())

    def test_a_cancelled_load_lets_the_event_loop_run_and_frees_all(self) -> None:
        is_reading = threading.Event()
        may_read = threading.Event()

        class Held(io.BytesIO):
            def read(self, count: int | None = -1) -> bytes:
                is_reading.set()
                may_read.wait()
                return super().read(count)

        async def run(file: Held) -> None:
            task = asyncio.create_task(Engine.async_load(model_reader=file))
            await asyncio.to_thread(is_reading.wait)
            task.cancel()
            await asyncio.sleep(0.01)
            may_read.set()
            with self.assertRaises(asyncio.CancelledError):
                await task

        file = Held(GGUF.read_bytes())
        watched = weakref.ref(file)
        asyncio.run(run(file))
        del file
        gc.collect()
        self.assertIsNone(watched())

    def test_a_load_times_out(self) -> None:
        self.assertRaises(TimeoutError, Engine, model=GGUF, timeout=0)
