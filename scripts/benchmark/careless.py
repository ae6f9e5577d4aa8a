"""Careless clients: huge bodies, readers that stall, silent connections, and clients that leave."""

from __future__ import annotations

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit


def connect(url: str) -> socket.socket:
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # so that a stall is felt at once
    connection.settimeout(60)
    connection.connect(("127.0.0.1", urlsplit(url).port))
    return connection


def request_of(body: dict[str, Any], path: str = "/v1/completions") -> bytes:
    data = json.dumps(body).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data


@contextmanager
def careless_clients(url: str, model: str = "", pause: float = 0.5) -> Iterator[None]:
    """Run the careless clients during the block. Each kind comes again `pause` seconds after it has ended.

    The silent and the stalled stay to the end.
    """
    huge = request_of({"model": model, "prompt": "word " * 3_000_000})
    endless = {"model": model, "prompt": "Once", "stream": True, "max_tokens": -1, "ignore_eos": True}
    stopping = threading.Event()

    def keep_sending(request: bytes, waits: bool) -> None:
        while not stopping.wait(pause):
            with suppress(OSError), connect(url) as connection:
                connection.sendall(request)
                if waits:
                    connection.recv(1)

    kinds = [(huge, True)] * 4 + [(huge, False)] * 4 + [(request_of(endless), True)] * 2
    threads = [threading.Thread(target=keep_sending, args=kind) for kind in kinds]
    with ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(connect(url))
        for _ in range(2):
            stack.enter_context(connect(url)).sendall(request_of(endless | {"n": 2, "logprobs": 100}))
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stopping.set()
            for thread in threads:
                thread.join()
