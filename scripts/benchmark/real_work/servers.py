"""Starts each contender's server, and times the replies that it streams."""

from __future__ import annotations

import http.client
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..cases import OURS, PEER, SERVER
from ..clients import free_port, wait_for_port
from .plays import Messages

_SAMPLING = {"temperature": 1, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
_LONGEST = 8192  # tokens, of a conversation


class Contender(NamedTuple):
    """`command` has a place for the port. `holding` is the field that keeps a reply from ending early."""

    command: list[str]
    holding: str


def contenders(model: str, threads: int, peer: str, xllamacpp: str) -> dict[str, Contender]:
    """Give llamapy no flags, and the peers those that they need to do the work on all the cores."""
    flags: Mapping[str, object] = {"model": model, "host": "127.0.0.1", "port": "{port}", "n_ctx": _LONGEST}
    flags = {**flags, "n_threads": threads, "n_threads_batch": threads, "verbose": False}
    flags = {**flags, "interrupt_requests": False, "logits_all": False}
    theirs = [xllamacpp, "-m", "benchmark.xllama_server", model, "{port}", str(threads)]
    return {
        OURS: Contender([sys.executable, "-m", "llamapy", "server", model, "-p", "{port}"], "ignore_eos"),
        f"{SERVER}, separate caches": Contender([*theirs, "separate", str(8 * _LONGEST)], "ignore_eos"),
        f"{SERVER}, one cache": Contender([*theirs, "unified", str(3 * _LONGEST)], "ignore_eos"),
        PEER: Contender(
            [peer, "-m", "llama_cpp.server", *(f"--{name}={value}" for name, value in flags.items())],
            "min_tokens",
        ),
    }


class Client:
    def __init__(self, port: int, holding: str, seed: int) -> None:
        self._port, self._holding, self._seed = port, holding, seed
        self.waits: list[float] = []  # for each reply's first token, in seconds

    def ask(self, messages: Messages, n_tokens: int) -> str:
        body: dict[str, Any] = {
            "messages": messages,
            "max_tokens": n_tokens,
            "stream": True,
            "seed": self._seed,
        }
        body |= _SAMPLING | {self._holding: n_tokens if self._holding == "min_tokens" else True}
        began, parts, reason = time.perf_counter(), list[str](), None
        with closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
            for line in connection.getresponse():
                for choice in json.loads(line[6:])["choices"] if line.startswith(b"data: {") else ():
                    reason = choice.get("finish_reason") or reason
                    if text := choice["delta"].get("content"):
                        self.waits += [] if parts else [time.perf_counter() - began]
                        parts.append(text)
        if reason != "length":
            raise RuntimeError(f"a reply ended with {reason!r}, before its {n_tokens} tokens")
        return "".join(parts)


def _is_loading(port: int) -> bool:
    """llama.cpp's server listens before it has its model."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == http.client.SERVICE_UNAVAILABLE


@contextmanager
def serving(contender: Contender, seed: int) -> Iterator[Client]:
    """Start a server, have it load its model, and end it after the block."""
    port, quiet = free_port(), subprocess.DEVNULL
    command = [word.replace("{port}", str(port)) for word in contender.command]
    folder = Path(__file__).parents[2]
    server = subprocess.Popen(
        command, stdin=quiet, stdout=quiet, stderr=quiet, cwd=folder, start_new_session=True
    )
    try:
        wait_for_port(port, server)
        while _is_loading(port):
            time.sleep(0.1)
        client = Client(port, contender.holding, seed)
        client.ask([{"role": "user", "content": "Count to twenty."}], 16)
        client.waits.clear()
        yield client
    finally:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()
