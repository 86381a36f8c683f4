"""Hub names, against a hub on loopback that has the model of bindings/tiny_gguf.py."""

import asyncio
import json
import logging
import os
import pty
import signal
import subprocess
import sys
import tempfile
import threading
import unittest
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import libengine
from libengine import Download, Engine, EngineError

WEIGHTS = Path(os.environ["LIBENGINE_TEST_GGUF"]).read_bytes()
NAME = "mock/tiny/tiny.gguf"
COMMIT = "a" * 40
FILES = {
    "/api/models/mock/tiny/revision/main": json.dumps(
        {"sha": COMMIT, "siblings": [{"rfilename": "tiny.gguf"}]}
    ).encode(),
    f"/mock/tiny/resolve/{COMMIT}/tiny.gguf": WEIGHTS,
}


class Hub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests = 0
        # If set, a download stops in the middle until its client has gone.
        self.stalls = False
        self.has_stalled = threading.Event()
        self.client_has_gone = threading.Event()


class Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        self.server.requests += 1
        if self.path not in FILES:
            self.send_error(404)
            return
        body = FILES[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        stalls = self.server.stalls and body is WEIGHTS and "Range" not in self.headers
        with suppress(ConnectionError):
            self.wfile.write(body[: len(body) // 2] if stalls else body)
            if stalls:
                self.server.has_stalled.set()
                self.rfile.read()
        if stalls:
            self.server.client_has_gone.set()

    def log_message(self, *_: object, **__: object) -> None:
        pass


class HubTest(unittest.TestCase):
    def setUp(self) -> None:
        self.hub = self.enterContext(Hub())
        threading.Thread(target=self.hub.serve_forever, args=[0.01]).start()
        self.addCleanup(self.hub.shutdown)
        # Nothing else is passed on, so the mock gets no token, and no proxy comes between.
        settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.hub.server_port}",
            "HF_HOME": self.enterContext(tempfile.TemporaryDirectory()),
        }
        self.enterContext(patch.dict(os.environ, settings, clear=True))

    def terminal_output(self, arguments: str) -> bytes:
        """What a load writes to a terminal on standard error."""
        ours, theirs = pty.openpty()
        command = [sys.executable, "-c", f"import libengine; libengine.Engine(model={NAME!r}, {arguments})"]
        with subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm"}) as child:
            os.close(theirs)
            output = b""
            with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux tells of the end by an error.
                while part := terminal.read(4096):
                    output += part
        self.assertEqual(child.returncode, 0, output)
        return output

    def test_a_name_is_downloaded_once_with_progress(self) -> None:
        seen: list[Download] = []
        with self.assertLogs("libengine", logging.INFO) as logs, Engine(model=NAME, on_download=seen.append) as engine:
            self.assertEqual(engine.info().layers, 4)
        self.assertEqual(seen[-1], Download("tiny.gguf", len(WEIGHTS), len(WEIGHTS)))
        self.assertIn("INFO:libengine:downloading tiny.gguf", logs.output)
        requests = self.hub.requests
        self.assertEqual(Path(libengine.fetch(NAME)).read_bytes(), WEIGHTS)
        self.assertEqual(libengine.plan(model=NAME).layers, 4)
        with Engine(model=NAME, draft_model=NAME) as engine:
            self.assertGreater(engine.stats().draft_model_bytes, 0)
            self.assertRaisesRegex(EngineError, "adapter", engine.load_adapter, NAME)
        self.assertEqual(self.hub.requests, requests)

    def test_a_terminal_gets_a_bar(self) -> None:
        self.assertIn(b"tiny.gguf", self.terminal_output(""))

    def test_a_callback_takes_the_place_of_the_bar(self) -> None:
        self.assertEqual(self.terminal_output("on_download=id"), b"")

    def test_only_a_string_that_is_a_name_reaches_the_hub(self) -> None:
        for model in (Path(NAME), "./mock/tiny", "--help", "a\0b"):
            self.assertRaises(EngineError, Engine, model=model)
        self.assertRaisesRegex(TypeError, "treads", Engine, model=NAME, treads=1)
        self.assertRaisesRegex(EngineError, "neither a path", libengine.fetch, "tiny")
        self.assertEqual(self.hub.requests, 0)

    def test_the_hubs_error_is_raised(self) -> None:
        with self.assertRaisesRegex(EngineError, "mock/other.*404") as raised:
            Engine(model="mock/other")
        self.assertEqual(raised.exception.code, "io")

    def test_cancelling_the_task_ends_the_download(self) -> None:
        async def run() -> None:
            task = asyncio.create_task(Engine.async_load(model=NAME, on_download=id))
            self.assertTrue(await asyncio.to_thread(self.hub.has_stalled.wait, 300))
            task.cancel()
            with self.assertRaises(asyncio.CancelledError):
                await task

        self.hub.stalls = True
        asyncio.run(run())
        self.assertTrue(self.hub.client_has_gone.wait(60))

    def test_ctrl_c_ends_the_download_and_a_later_one_works(self) -> None:
        def interrupt() -> None:
            self.hub.has_stalled.wait()
            signal.raise_signal(signal.SIGINT)

        # A shell starts its background jobs with this signal ignored.
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        self.hub.stalls = True
        threading.Thread(target=interrupt, daemon=True).start()
        self.assertRaises(KeyboardInterrupt, Engine, model=NAME, on_download=id)
        self.assertTrue(self.hub.client_has_gone.wait(60))
        self.hub.stalls = False
        self.assertEqual(Path(libengine.fetch(NAME, on_download=id)).read_bytes(), WEIGHTS)
