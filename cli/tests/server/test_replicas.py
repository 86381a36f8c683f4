"""Two replicas behind vllm-router."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from servers import Endpoint, Server, wait_until

WORLDS = [
    "Mara is the blacksmith of a mountain village, where snow closes the pass from the first frost until spring. " * 2,
    "Deep under the sea lies a city of glass, whose keeper trades pearls for any story that she has not heard. " * 2,
]


def free_ports() -> list[int]:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return [first.getsockname()[1], second.getsockname()[1]]


@contextmanager
def router_for(replicas: list[Server]) -> Iterator[Endpoint]:
    port, metrics_port = free_ports()
    flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port} "
    flags += "--policy cache_aware --worker-startup-check-interval 1 --log-level error --worker-urls"
    program = Path(sys.executable).with_name("vllm-router")
    with subprocess.Popen([program, *flags.split(), *(replica.url for replica in replicas)]) as process:
        router = Endpoint(port, replicas[0].client.api_key)

        def is_up() -> bool:
            assert process.poll() is None
            with suppress(ConnectionError):
                return router.ask("/health").status == 200
            return False

        try:
            wait_until(is_up)
            yield router
        finally:
            process.kill()


def ask(endpoint: Endpoint, world: int, question: int) -> tuple[str, int]:
    """The reply, and how much of its prompt was cached."""
    reply = endpoint.client.chat.completions.create(
        model="any name",
        messages=[{"role": "system", "content": WORLDS[world]}, {"role": "user", "content": f"Count to {question}."}],
        temperature=0,
        max_tokens=12,
    )
    return reply.choices[0].message.content, reply.usage.prompt_tokens_details.cached_tokens


def test_a_prefix_returns_to_its_replica_and_a_killed_one_loses_no_request() -> None:
    flags = ["--threads", "1", "--quant", "q8_0"]
    with Server(*flags, key="sesame") as one, Server(*flags, key="sesame") as two, router_for([one, two]) as router:
        # While one replica is busy with the first world, the second world goes to the other.
        messages = [{"role": "system", "content": WORLDS[0]}]
        busy = router.client.chat.completions.create(
            model="", messages=messages, stream=True, extra_body={"ignore_eos": True}
        )
        first, second = (one, two) if one.metric("slots_used") else (two, one)
        ask(router, 1, 0)
        busy.close()
        wait_until(lambda: first.metric("requests_cancelled_total") == 1)
        assert all(ask(router, world, 1)[1] > 40 for world in (1, 0, 0, 1))
        assert [replica.metric("requests_completed_total") for replica in (first, second)] == [3, 3]

        load = [(question % 2, question) for question in range(2, 14)]
        with ThreadPoolExecutor(4) as pool:
            replies = [pool.submit(ask, router, *job) for job in load]
            wait_until(lambda: first.metric("requests_decoding") > 0)
            first.process.kill()
            got = [reply.result()[0] for reply in replies]
            assert second.metric("requests_completed_total") > 3 + len(load) // 2
            assert got == list(pool.map(lambda job: ask(second, *job)[0], load))
