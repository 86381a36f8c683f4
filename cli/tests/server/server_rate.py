"""The server's rate as a share of `engine-cli run`'s, on the same requests, in rounds that take turns.

python3 cli/tests/server/server_rate.py target/release/engine-cli MODEL [ROUNDS]
"""

import json
import random
import statistics
import subprocess
import sys
import time
from http.client import HTTPConnection

# Requests, prompt tokens and reply tokens.
WORKLOADS = {"decode": (1, 16, 64), "crowd": (32, 32, 32)}
WAYS = ["run", "whole", "streamed"]


def measure(runner: subprocess.Popen[str], connections: list[HTTPConnection], workload: str, way: str) -> float:
    """Seconds, for prompts that no cache has seen."""
    count, prompt, reply = WORKLOADS[workload]
    prompts = [random.choices(range(20, 250), k=prompt) for _ in range(count)]
    settings = {"max_tokens": reply, "temperature": 0, "ignore_eos": True}
    assert runner.stdin and runner.stdout
    start = time.perf_counter()
    if way == "run":
        print(*(json.dumps({"tokens": ids, **settings}) for ids in prompts), sep="\n", file=runner.stdin, flush=True)
        answers = [runner.stdout.readline() for _ in prompts]
    else:
        for connection, ids in zip(connections, prompts):
            body = json.dumps({"prompt": ids, "stream": way == "streamed", **settings})
            connection.request("POST", "/v1/completions", body.encode())
        answers = [connection.getresponse().read().decode() for connection in connections[:count]]
    seconds = time.perf_counter() - start
    assert all('"finish_reason":"length"' in answer for answer in answers), answers
    return seconds


def main(program: str, model: str, rounds: str = "9") -> None:
    pipe = subprocess.PIPE
    with (
        subprocess.Popen([program, "run", model], stdin=pipe, stdout=pipe, text=True) as runner,
        subprocess.Popen([program, "serve", model, "--port", "0"], stderr=pipe, text=True) as server,
    ):
        try:
            port = next(int(line.rsplit(":")[-1]) for line in server.stderr or [] if "listening on" in line)
            connections = [HTTPConnection("127.0.0.1", port) for _ in range(32)]
            for workload, (count, _, reply) in WORKLOADS.items():
                times: dict[str, list[float]] = {way: [] for way in WAYS}
                for turn in range(1 + int(rounds)):
                    for way in WAYS[turn % 3 :] + WAYS[: turn % 3]:
                        times[way].append(measure(runner, connections, workload, way))
                # The first round only warms up.
                report = f"{workload:7} run {count * reply / statistics.median(times['run'][1:]):.0f} tokens/s"
                for way in WAYS[1:]:
                    shares = [base / ours for base, ours in zip(times["run"][1:], times[way][1:])]
                    report += f"; {way} {statistics.median(shares):.1%} ({min(shares):.0%} to {max(shares):.0%})"
                print(report, flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
