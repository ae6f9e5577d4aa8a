"""Other machines' devices, over llama.cpp's RPC backend.

The engine waits for ever on a worker that is silent, and on some failures ends the process. So a worker
is first greeted from Python, with a time limit.
"""

from __future__ import annotations

import errno
import ipaddress
import os
import re
import socket
import struct
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import psutil

from .. import native
from .._util.errors import DeviceError, Error
from .._util.host import cores
from .._util.options import integer, text
from .._util.pulse import Pulse
from . import log, process
from .devices import DeviceHandle, worker_turn

_TIMEOUT = 3  # seconds
_HELLO = struct.pack("<BQ24x", 14, 24)  # the command, the length of what follows, and no optional transports
_ANSWER = struct.Struct("<QBBBx24x")  # its length, and the protocol's version
_POLL = 0.05  # seconds. The engine's one call never returns, and gives no sign that it has begun to listen.

_connected: dict[str, list[DeviceHandle]] = {}


def _require_backend() -> None:
    library = process.start()
    if not native.ggml_backend_reg_by_name(b"RPC"):
        raise DeviceError(
            f"the engine in {library.prefix} was built without RPC, so it cannot use or be a worker. "
            "llamapy's default build, from source, has it."
        )


def _resolve(host: str) -> str:
    """Resolve a host to IPv4, which is all that the engine speaks, and so to one name for each worker."""
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise DeviceError(f"cannot find the host {host!r}: {error}") from None


def _own_sockets() -> list[Any]:
    if sys.platform == "win32":  # Wine does not say whose a socket is
        return [each for each in psutil.net_connections("tcp4") if each.pid in (os.getpid(), 0)]
    return list(psutil.Process().net_connections("tcp4"))


def check_reachable(endpoint: str) -> None:
    """Raise `DeviceError` unless the worker would answer the engine now."""
    host, _, port = endpoint.partition(":")
    address = (host, int(port))
    # A worker serves one connection at a time, so it would not answer a second one from us.
    sockets = _own_sockets() if endpoint in _connected else []
    states = {each.status for each in sockets if tuple(each.raddr) == address}
    if psutil.CONN_CLOSE_WAIT in states:
        raise DeviceError(f"the worker at {endpoint} has closed its connection")
    if psutil.CONN_ESTABLISHED in states:
        return
    try:
        with socket.create_connection(address, _TIMEOUT) as connection, connection.makefile("rb") as reader:
            connection.sendall(_HELLO)
            answer = reader.read(_ANSWER.size)
    except TimeoutError:
        raise DeviceError(
            f"the worker at {endpoint} did not answer in {_TIMEOUT} seconds: "
            "it is unreachable, is serving another process, or is not a worker"
        ) from None
    except OSError as error:
        raise DeviceError(f"cannot reach a worker at {endpoint}: {error.strerror or error}") from None
    if len(answer) < _ANSWER.size or _ANSWER.unpack(answer)[0] != _ANSWER.size - 8:
        raise DeviceError(f"{endpoint} is not a worker, or runs an incompatible version of llama.cpp")


def connect(address: str) -> list[DeviceHandle]:
    """Connect to a worker. Raises `ValueError` and `DeviceError`."""
    match = re.fullmatch(r"([^:\s\0]+):([0-9]{1,5})", text("the address", address))
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError(f'a worker\'s address is "host:port", not {address!r}')
    _require_backend()
    process.claim_compute()
    endpoint = f"{_resolve(match[1])}:{int(match[2])}"
    with process.setting_up(worker_turn(endpoint)):
        check_reachable(endpoint)
        if endpoint not in _connected:
            with log.explained(DeviceError, f"cannot use the worker at {endpoint}"):
                registry = native.llamapy_worker_connect(endpoint.encode())
                if not registry:
                    raise Error("it offers no device")
                indices = range(native.ggml_backend_reg_dev_count(registry))
                _connected[endpoint] = [
                    DeviceHandle(native.ggml_backend_reg_dev_get(registry, index), endpoint)
                    for index in indices
                ]
    return _connected[endpoint]


def connected() -> list[DeviceHandle]:
    return [backend for backends in list(_connected.values()) for backend in backends]


def serve(
    host: str,
    port: int,
    backends: Sequence[DeviceHandle],
    n_threads: int | None,
    ready: Callable[[str], object],
) -> None:
    """Serve until the process ends. `ready` gets the address. Raises `DeviceError`."""
    port = integer("port", port, 0, 2**16 - 1)
    n_threads = cores() if n_threads is None else integer("n_threads", n_threads, 1, 512)
    _require_backend()
    process.claim_compute()
    address = _resolve(text("host", host))
    if not ipaddress.ip_address(address).is_loopback:
        warnings.warn(
            f"the worker listens on {address} with no authentication: "
            "anyone who can reach it can run code on this machine",
            stacklevel=3,
        )
    try:
        with socket.create_server((address, port)) as trial:  # the engine would not say what is wrong
            port = trial.getsockname()[1]
    except OSError as error:
        reason = "Address already in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise DeviceError(f"cannot listen on {address}:{port}: {reason}") from None

    endpoint = f"{address}:{port}"
    pointers = (native.ggml_backend_dev_t * len(backends))(*(backend.pointer for backend in backends))
    thread = process.start_thread(
        "worker", lambda: native.llamapy_worker_serve(endpoint.encode(), n_threads, pointers, len(backends))
    )
    announced = False
    with closing(Pulse(address, port)) as pulse:
        while thread.is_alive():
            time.sleep(_POLL)
            pulse.answer()
            process.start().forward_log()
            if not announced and _listening(endpoint):
                announced = True
                ready(endpoint)
    raise DeviceError(f"the worker on {endpoint} has stopped")


def _listening(endpoint: str) -> bool:
    sockets = _own_sockets()
    return any(s.status == psutil.CONN_LISTEN and "{}:{}".format(*s.laddr) == endpoint for s in sockets)
