"""The server's rate as a share of `engine-cli run`'s, and that of /v1/responses as a share of a chat's.

Each comparison has the same requests, in rounds that take turns.

python3 cli/tests/server/server_rate.py target/release/engine-cli MODEL [ROUNDS [completions|responses]]
"""

import json
import random
import statistics
import subprocess
import sys
import time
from http.client import HTTPConnection
from typing import Any

# Requests, prompt tokens and reply tokens.
WORKLOADS = {"decode": (1, 16, 64), "crowd": (32, 32, 32)}
# The first way of each is what the others are compared with.
COMPARISONS = [
    ["run", "completions", "completions streamed"],
    ["chat/completions", "responses"],
    ["chat/completions streamed", "responses streamed"],
]


def prompt_field(path: str, tokens: int) -> dict[str, Any]:
    """A prompt that no cache has seen. A chat has digits, which most models give a token each, within its template."""
    ids, digits = random.choices(range(20, 250), k=tokens), "".join(random.choices("0123456789", k=tokens))
    fields: dict[str, dict[str, Any]] = {
        "run": {"tokens": ids},
        "completions": {"prompt": ids},
        "chat/completions": {"messages": [{"role": "user", "content": digits}]},
        "responses": {"input": digits},
    }
    return fields[path]


def measure(runner: subprocess.Popen[str], connections: list[HTTPConnection], workload: str, way: str) -> float:
    """Seconds."""
    count, prompt, reply = WORKLOADS[workload]
    path, _, streamed = way.partition(" ")
    settings = {"max_tokens": reply, "temperature": 0, "ignore_eos": True} | ({"stream": True} if streamed else {})
    bodies = [json.dumps(prompt_field(path, prompt) | settings) for _ in range(count)]
    assert runner.stdin and runner.stdout
    start = time.perf_counter()
    if path == "run":
        print(*bodies, sep="\n", file=runner.stdin, flush=True)
        answers = [runner.stdout.readline() for _ in bodies]
    else:
        for connection, body in zip(connections, bodies):
            connection.request("POST", f"/v1/{path}", body.encode())
        answers = [connection.getresponse().read().decode() for connection in connections[:count]]
    seconds = time.perf_counter() - start
    ending = '"reason":"max_output_tokens"' if path == "responses" else '"finish_reason":"length"'
    assert all(ending in answer for answer in answers), answers
    return seconds


def compare(
    runner: subprocess.Popen[str], connections: list[HTTPConnection], workload: str, ways: list[str], rounds: int
) -> str:
    times: dict[str, list[float]] = {way: [] for way in ways}
    for turn in range(1 + rounds):
        first = turn % len(ways)
        for way in ways[first:] + ways[:first]:
            times[way].append(measure(runner, connections, workload, way))
    # The first round only warms up.
    base_times = times[ways[0]][1:]
    count, _, reply = WORKLOADS[workload]
    report = f"{workload:7} {ways[0]} {count * reply / statistics.median(base_times):.0f} tokens/s"
    for way in ways[1:]:
        shares = [base / ours for base, ours in zip(base_times, times[way][1:])]
        report += f"; {way} {statistics.median(shares):.1%} ({min(shares):.0%} to {max(shares):.0%})"
    return report


def main(program: str, model: str, rounds: str = "9", only: str = "") -> None:
    pipe, plain = subprocess.PIPE, [model, "--speculate", "off"]
    with (
        subprocess.Popen([program, "run", *plain], stdin=pipe, stdout=pipe, text=True) as runner,
        subprocess.Popen([program, "serve", *plain, "--port", "0"], stderr=pipe, text=True) as server,
    ):
        try:
            port = next(int(line.rsplit(":")[-1]) for line in server.stderr or [] if "listening on" in line)
            for workload in WORKLOADS:
                for ways in COMPARISONS:
                    if ways[1].startswith(only):
                        connections = [HTTPConnection("127.0.0.1", port) for _ in range(32)]
                        print(compare(runner, connections, workload, ways, int(rounds)), flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
