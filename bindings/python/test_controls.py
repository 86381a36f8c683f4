"""Pausing, threads, shared workers and readers. Run by scripts/test-hosts, on the model of bindings/tiny_gguf.py."""

import gc
import io
import os
import time
import unittest
import weakref
import zipfile
from pathlib import Path

import libengine
from libengine import Engine, EngineError, Request, Workers

GGUF = Path(os.environ["LIBENGINE_TEST_GGUF"])
REQUEST: Request = {"tokens": [1, 50, 60], "max_tokens": 8, "ignore_eos": True, "seed": 1, "logprobs": True}


def answer(engine: Engine) -> list[float]:
    return engine.generate(**REQUEST).logprobs


class Unplugged(io.BytesIO):
    def read(self, _count: int | None = -1) -> bytes:
        raise OSError("the disc is out")


class ControlsTest(unittest.TestCase):
    expected: list[float]

    @classmethod
    def setUpClass(cls) -> None:
        with Engine(model=GGUF, threads=1) as engine:
            cls.expected = answer(engine)

    def test_a_paused_engine_waits_and_still_cancels(self) -> None:
        with Engine(model=GGUF) as engine:
            engine.pause()
            reply = engine.submit(**REQUEST)
            unwanted = engine.submit(**REQUEST)
            unwanted.cancel()
            self.assertEqual(unwanted.result().finish, "cancelled")
            before = time.process_time()
            time.sleep(0.3)
            self.assertLess(time.process_time() - before, 0.05)
            self.assertEqual((engine.stats().is_paused, engine.stats().batches, reply.done()), (True, 0, False))
            engine.resume()
            self.assertEqual(reply.result().logprobs, self.expected)

    def test_threads_and_the_duty_change(self) -> None:
        with Engine(model=GGUF, threads=1, background_duty_percent=0) as engine:
            reply = engine.submit(**REQUEST)
            engine.step()
            engine.set_threads(3)
            engine.set_background_duty(100)
            self.assertEqual(reply.result().logprobs, self.expected)
            self.assertEqual((engine.stats().threads, engine.stats().background_duty_percent), (3, 100))
            engine.set_background_duty(0)
            self.assertEqual(engine.step(), 0)
            self.assertRaisesRegex(EngineError, "threads is 0", engine.set_threads, 0)

    def test_engines_share_workers_that_are_closed_first(self) -> None:
        with Workers(threads=3, priority="low") as workers:
            engines = [self.enterContext(Engine(model=GGUF, workers=workers)) for _ in range(2)]
        self.assertEqual([(answer(engine), engine.stats().threads) for engine in engines], [(self.expected, 3)] * 2)
        self.assertRaisesRegex(EngineError, "destroyed", Engine, model=GGUF, workers=workers)
        self.assertRaisesRegex(EngineError, "processor 5000", Workers, cpus=[5000])

    def test_a_model_loads_from_a_compressed_archive(self) -> None:
        archive = self.enterContext(zipfile.ZipFile(io.BytesIO(), "w", zipfile.ZIP_DEFLATED))
        archive.write(GGUF, "model.gguf")
        with archive.open("model.gguf") as member, Engine(model_reader=member) as engine:
            engine.evict_layers(0, 2, "file")
            self.assertEqual((answer(engine), engine.stats().layers_in_file), (self.expected, 2))
        self.assertEqual(libengine.plan(model_reader=io.BytesIO(GGUF.read_bytes())).layers, 4)

    def test_a_readers_error_is_the_cause(self) -> None:
        with self.assertRaisesRegex(EngineError, "read callback") as raised:
            Engine(model_reader=Unplugged(b"GGUF"))
        self.assertEqual((raised.exception.code, str(raised.exception.__cause__)), ("io", "the disc is out"))

    def test_a_reader_is_kept_unless_it_is_read_once(self) -> None:
        for once in (False, True):
            file = io.BytesIO(GGUF.read_bytes())
            watched = weakref.ref(file)
            with Engine(model_reader=file, model_read_once=once) as engine:
                del file
                gc.collect()
                self.assertEqual((watched() is None, answer(engine)), (once, self.expected))

    def test_gpus_are_listed_and_chosen(self) -> None:
        # scripts/test-hosts gives the machine a card that is too old.
        gpu = libengine.gpus()[0]
        self.assertEqual((gpu.device, gpu.index, gpu.kind), ("cuda", 0, "discrete"))
        self.assertIn("6.1", gpu.unusable_reason)
        self.assertRaisesRegex(EngineError, "no CUDA device 3", Engine, model=GGUF, device=gpu.device, device_index=3)
