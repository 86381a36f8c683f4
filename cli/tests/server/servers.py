"""Starts `engine-cli serve` on loopback, and talks to it. `ENGINE_CLI` is the program's path."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from http.client import HTTPConnection, HTTPMessage
from pathlib import Path
from typing import Any, NamedTuple, Self

import openai
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It is trained to call tools.
GRANITE = "ibm-granite/granite-4.0-350m"
PROJECT = Path(__file__).parents[3]
CLI = os.environ.get("ENGINE_CLI", str(PROJECT / "target/debug/engine-cli"))
# What transformers gives.
CASES = json.loads((PROJECT / "tests/fixtures/smollm2.json").read_text())[MODEL]["cases"]
CAPITAL, STORY = CASES[0], CASES[3]
# It would run for minutes.
ENDLESS = {"prompt": "Once", "max_tokens": 8000, "ignore_eos": True}
PATIENCE_SECONDS = 300


def command(subcommand: str, *flags: str, model: str = MODEL) -> list[str]:
    return [CLI, subcommand, model, "--device", "cpu", *flags]


def run(request: dict[str, Any], *flags: str, model: str = MODEL) -> Any:
    """What `engine-cli run` gives."""
    return json.loads(subprocess.check_output(command("run", *flags, model=model), input=json.dumps(request).encode()))


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Answer(NamedTuple):
    status: int
    headers: HTTPMessage
    text: str


class Endpoint:
    def __init__(self, port: int, key: str = "unused") -> None:
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        # Strict, so that every answer must fit the client's own types.
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=key, max_retries=0, _strict_response_validation=True
        )

    def send(
        self, path: str, body: Any = None, headers: dict[str, str] | None = None, method: str = ""
    ) -> HTTPConnection:
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
        return connection

    def ask(self, path: str, body: Any = None, headers: dict[str, str] | None = None, method: str = "") -> Answer:
        return answer_on(self.send(path, body, headers, method))

    def post(self, path: str, body: dict[str, Any]) -> Any:
        answer = self.ask(path, body)
        assert answer.status == 200, answer.text
        return json.loads(answer.text)

    def refusal(self, path: str, body: dict[str, Any]) -> str:
        answer = self.ask(path, body)
        assert answer.status == 400, answer.text
        return str(json.loads(answer.text)["error"]["message"])


def answer_on(connection: HTTPConnection) -> Answer:
    response = connection.getresponse()
    answer = Answer(response.status, response.headers, response.read().decode())
    connection.close()
    return answer


class Server(Endpoint):
    def __init__(self, *flags: str, model: str = MODEL, key: str = "") -> None:
        environment = {name: value for name, value in os.environ.items() if name != "LIBENGINE_API_KEY"}
        self.process = subprocess.Popen(
            command("serve", "--port", "0", *flags, model=model),
            env=environment | ({"LIBENGINE_API_KEY": key} if key else {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        super().__init__(int(self.await_note("listening on http://127.0.0.1:")), key or "unused")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()
        self.process.kill()
        self.process.communicate()

    def await_note(self, words: str) -> str:
        """What follows these words on standard error."""
        seen = ""
        for line in self.process.stderr or []:
            if words in line:
                return line.partition(words)[2]
            seen += line
        raise AssertionError(f"the server ended without {words!r}:\n{seen}")

    def metric(self, name: str, **labels: str) -> float:
        text = self.ask("/metrics", headers={"Authorization": f"Bearer {self.client.api_key}"}).text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return next(sample.value for sample in samples if (sample.name, sample.labels) == (f"engine_{name}", labels))
