"""Who may call, how much they may ask, and how requests and the server end."""

import json
import signal
import subprocess
from collections.abc import Iterator

import openai
import pytest
from servers import CAPITAL, ENDLESS, PATIENCE_SECONDS, Server, answer_on, command, wait_until

KEY = {"Authorization": "Bearer sesame"}
PAGE = "http://localhost:5173"
SHORT = {"prompt": "Once", "max_tokens": 1}


@pytest.fixture(scope="module")
def strict() -> Iterator[Server]:
    flags = f"--slots 1 --max-queue 1 --max-body 4K --allow-origin {PAGE}/ --allow-host llm.internal"
    with Server(*flags.split(), key="sesame") as started:
        yield started


def refusal(*flags: str) -> str:
    """The model does not exist, so that nothing could be served even if the flags were taken."""
    ended = subprocess.run(
        command("serve", *flags, model="./absent"), capture_output=True, text=True, check=False, env={}
    )
    assert ended.returncode in (1, 2) and "absent" not in ended.stderr
    return ended.stderr


def test_unsafe_or_impossible_flags_are_refused_before_the_load(server: Server) -> None:
    # The port is taken, so that it could not listen there even without the check.
    assert "needs an API key" in refusal("--host", "0.0.0.0", "--port", str(server.port))
    assert "not empty" in refusal("--api-key", "", "--port", "0")
    assert "a scheme and a host" in refusal("--allow-origin", "localhost:5173", "--port", "0")
    assert f"cannot listen on 127.0.0.1:{server.port}" in refusal("--port", str(server.port))


def test_everything_but_health_needs_the_key(strict: Server) -> None:
    assert strict.client.models.list().data and strict.ask("/health").status == 200
    for wrong in ["sesam", "sesame2"]:
        with pytest.raises(openai.AuthenticationError):
            strict.client.with_options(api_key=wrong).models.list()
    posts = ["chat/completions", "chat/completions/render", "completions", "completions/render", "embeddings"]
    assert {strict.ask(f"/v1/{path}", SHORT).status for path in posts} == {401}
    assert {strict.ask(path).status for path in ["/v1/models", "/v1/models/any", "/metrics"]} == {401}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.example", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": PAGE},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "page.example"},
        {"Host": "localhost.page.example:80"},
        {"Host": "127.0.0.1.page.example"},
    ],
)
def test_pages_and_foreign_hosts_are_refused_by_default(server: Server, headers: dict[str, str]) -> None:
    for method in ["POST", "OPTIONS"]:
        answer = server.ask("/v1/completions", SHORT, headers, method)
        assert (
            answer.status == 403 and "--allow-" in answer.text and "Access-Control-Allow-Origin" not in answer.headers
        )


def test_allowed_pages_and_hosts_get_through(strict: Server) -> None:
    wish = {"Origin": PAGE, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = strict.ask("/v1/completions", headers=wish, method="OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (200, "authorization")
    for key, status in [(KEY, 200), ({}, 401)]:
        answer = strict.ask("/v1/completions", SHORT, key | {"Origin": PAGE, "Sec-Fetch-Site": "cross-site"})
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, PAGE)
    assert strict.ask("/health", headers={"Origin": "http://localhost:5174"}).status == 403
    for host in ["localhost:1", "[::1]:1", "LLM.internal:443"]:
        assert strict.ask("/health", headers={"Host": host}).status == 200


def test_a_body_past_the_limit_gets_413_with_or_without_its_length(strict: Server) -> None:
    body = json.dumps(SHORT).encode().ljust(4096)
    assert strict.ask("/v1/completions", body, KEY).status == 200
    chunked = b"1001\r\n" + body + b" \r\n0\r\n\r\n"
    for data, headers in [(body + b" ", KEY), (chunked, KEY | {"Transfer-Encoding": "chunked"})]:
        answer = strict.ask("/v1/completions", data, headers)
        assert answer.status == 413 and "4096 bytes" in answer.text


def test_a_full_server_answers_429_until_clients_leave(strict: Server) -> None:
    cancelled = strict.metric("requests_cancelled_total")
    running = strict.send("/v1/completions", ENDLESS | {"stream": True}, KEY)
    stream = running.getresponse()
    assert stream.readline().startswith(b"data: ")
    # Two prompts do not fit beside it, and the one that did is taken back.
    assert strict.ask("/v1/completions", ENDLESS | {"prompt": ["a", "b"]}, KEY).status == 429
    wait_until(lambda: strict.metric("requests_cancelled_total") == cancelled + 1)
    assert "can never fit" in strict.ask("/v1/completions", SHORT | {"prompt": ["a", "b", "c"]}, KEY).text

    waiting = strict.send("/v1/completions", ENDLESS, KEY)
    wait_until(lambda: strict.metric("queue_length") == 1)
    with pytest.raises(openai.RateLimitError, match="queue is full") as full:
        strict.client.chat.completions.create(model="", messages=CAPITAL["messages"])
    assert full.value.response.headers["Retry-After"] == "1"

    stream.close()
    running.close()
    wait_until(lambda: strict.metric("requests_cancelled_total") == cancelled + 2)
    wait_until(lambda: strict.metric("requests_decoding") == 1)
    waiting.close()
    wait_until(lambda: strict.metric("requests_cancelled_total") == cancelled + 3)
    assert strict.metric("pages_in_use") == 0 and strict.ask("/v1/completions", SHORT, KEY).status == 200


def test_metrics_count_tokens_requests_and_responses(server: Server) -> None:
    def counts() -> list[float]:
        responses = server.metric("http_responses_total", route="/v1/completions", status="200")
        return [server.metric("generated_tokens_total"), server.metric("request_first_token_seconds_count"), responses]

    server.ask("/v1/completions", SHORT)
    before = counts()
    server.ask("/v1/completions", {"prompt": ["Once", "Twice"], "max_tokens": 3, "ignore_eos": True})
    assert [after - earlier for after, earlier in zip(counts(), before)] == [6, 2, 1]
    server.ask("/made/up")
    assert server.metric("http_responses_total", route="other", status="404") >= 1
    assert 0 < server.metric("step_seconds_p50") < PATIENCE_SECONDS and server.metric("slots") == 64


def test_a_signal_lets_replies_finish_and_a_second_ends_the_rest() -> None:
    with Server("--drain-seconds", "9999", "--stats", "--slots", "2") as server:
        endless = server.send("/v1/completions", ENDLESS)
        endless_stream = server.client.chat.completions.create(
            model="", messages=CAPITAL["messages"], stream=True, extra_body={"ignore_eos": True}
        )
        wait_until(lambda: server.metric("slots_used") == 2)
        queued = server.send("/v1/chat/completions", {"messages": CAPITAL["messages"], "temperature": 0})
        wait_until(lambda: server.metric("queue_length") == 1)
        server.process.terminate()
        assert server.await_note("requests still open: ") == "3\n"
        endless.close()
        assert CAPITAL["text"] in answer_on(queued).text
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="the server is stopping"):
            list(endless_stream)
        printed, _ = server.process.communicate(timeout=PATIENCE_SECONDS)
        assert server.process.returncode == 0 and json.loads(printed)["stats"]["requests_cancelled"] == 2


def test_a_request_that_outlasts_the_drain_gets_503() -> None:
    with Server("--drain-seconds", "0", "--step-budget-us", "2000", "--ram-budget", "200M") as server:
        assert "context_length_exceeded" in server.ask("/v1/completions", ENDLESS).text
        endless = server.send("/v1/completions", ENDLESS | {"max_tokens": 2000})
        wait_until(lambda: server.metric("slots_used") == 1)
        server.process.terminate()
        assert answer_on(endless).status == 503 and server.process.wait(PATIENCE_SECONDS) == 0
