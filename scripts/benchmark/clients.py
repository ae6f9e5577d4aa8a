"""Streaming HTTP clients, as light as can be, since they share the cores with the server."""

from __future__ import annotations

import http.client
import json
import socket
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import Any

from . import workload as work
from .careless import careless_clients, connect, request_of


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return int(trial.getsockname()[1])


def wait_for_port(port: int, server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)


class Clients:
    """Sends requests to a server.

    `command` starts the server, unless it is running. `fields` are what its own dialect needs.
    """

    def __init__(self, port: int, command: list[str] | None, **fields: Any) -> None:
        self._port, self._fields = port, fields
        self._waits: list[float] = []
        if command:
            wait_for_port(port, subprocess.Popen(command, stdin=subprocess.DEVNULL))

    def run(self) -> int:
        with ThreadPoolExecutor(work.STREAMS) as pool:
            return sum(pool.map(self._stream, work.counting_prompts()))

    def first_token(self) -> float:
        """Return the median wait, in seconds, after the round that warmed up."""
        return statistics.median(self._waits[work.STREAMS :])

    def short_waits(self) -> list[float]:
        """Time a short request's first token: alone, by a long prompt, and by careless clients."""

        def median_wait() -> float:
            self._waits = []
            for number in range(9):
                time.sleep(0.2)
                self._stream(f"{number}. The capital of France is", 1)
            return statistics.median(self._waits)

        url, alone = f"http://127.0.0.1:{self._port}", median_wait()
        with connect(url) as connection:
            connection.sendall(request_of({"prompt": work.fresh_tokens(work.N_CTX - 512)}))
            beside_long = median_wait()
        with careless_clients(url):
            return [alone, beside_long, median_wait()]

    def _stream(self, prompt: str, max_tokens: int = work.SERVED_TOKENS) -> int:
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, **self._fields}
        began, events = time.perf_counter(), []
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(
                "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
            )
            for line in connection.getresponse():
                if line.startswith(b"data: {"):
                    events.append(json.loads(line[6:]))
                    self._waits += [time.perf_counter() - began] * (len(events) == 1)
        # With no usage, each token has had an event, and the end another.
        return int(events[-1]["usage"]["completion_tokens"]) if events[-1].get("usage") else len(events) - 1
