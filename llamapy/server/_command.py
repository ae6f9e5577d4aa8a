"""Runs the app under uvicorn, with each model in a process of its own."""

from __future__ import annotations

import asyncio
import signal
import socket
import warnings
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass

import llamapy

from .._util.extras import needs
from .._util.host import return_large_blocks
from .._wire.jobs import Open
from .._wire.refusal import Refusal
from ._app import app_for
from ._child import STOP_SIGNALS, Recipe
from ._connections import KEPT_ALIVE, Sweeper, keep_accepting
from ._guard import Guard, is_loopback
from ._log import LogFormat, event, write_to_stderr
from ._pool import Pool
from ._service import Service

with needs("server"):
    import uvicorn

__all__ = ["Recipe", "Settings", "serve"]

_TICKS_PER_SWEEP = 5  # of a tenth of a second each
_GRACE = 5  # seconds for clients to be told that their requests were cut off


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    api_key: str | None
    allow_origin: list[str]
    allow_host: list[str]
    max_requests: int
    max_body: int
    max_loaded: int | None
    idle: float
    drain: float
    preload: bool
    log_format: LogFormat

    def __post_init__(self) -> None:
        least = {"max_requests": 1, "max_body": 1, "max_loaded": 1, "idle": 0, "drain": 0, "port": 0}
        for name, low in least.items():
            if (value := getattr(self, name)) is not None and not value >= low:
                raise ValueError(f"--{name.replace('_', '-')} must be {low} or more, not {value}")
        if self.port >= 2**16:
            raise ValueError(f"--port must be under 65536, not {self.port}")


class _Server(uvicorn.Server):
    def __init__(self, service: Service, pool: Pool, drain: float) -> None:
        config = uvicorn.Config(
            app_for(service), log_config=None, access_log=False, ws="none", lifespan="off"
        )
        config.timeout_graceful_shutdown = int(min(drain, 2**31)) + _GRACE
        config.timeout_keep_alive = KEPT_ALIVE
        super().__init__(config)
        self._pool, self._drain, self._sweeper = pool, drain, Sweeper()
        keep_accepting(asyncio.get_running_loop())
        asyncio.get_running_loop().set_exception_handler(self._sweeper.on_loop_error)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._sweeper.sweep(self.server_state.connections)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain, and stop. Requests that outlast the drain get an error, and not just a closed connection."""
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=min(self._drain, 2**31))
        await self._pool.close()
        await draining


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


async def _preload(pool: Pool) -> None:
    for name, model in pool.models.items():
        try:
            async with aclosing(model.run(Open())) as results:
                await anext(results)
        except Refusal as refusal:
            why = (
                "" if model.state == "down" else f": {name}: {refusal.message}"
            )  # the log has the other kind
            raise llamapy.LoadError(f"the server did not start{why}") from None


async def _serve(recipes: Sequence[Recipe], keys: Mapping[str, str | None], settings: Settings) -> None:
    pool = Pool(recipes, settings.max_loaded, settings.idle, settings.log_format)
    guard = Guard(keys, settings.api_key, settings.allow_origin, settings.allow_host)
    service = Service(pool.models, guard, settings.max_requests, settings.max_body)
    with _listen(settings.host, settings.port) as listener:
        server = _Server(service, pool, settings.drain)
        host, port = listener.getsockname()[:2]
        if not is_loopback(host) and guard.open_names:
            names = ", ".join(guard.open_names)
            warnings.warn(f"anyone who can reach {host} can use {names}; set --api-key", stacklevel=1)
        pool.start()
        try:
            if settings.preload:
                await _preload(pool)
            # uvicorn raises the signal again after it has drained, and that is a clean end.
            for number in STOP_SIGNALS:
                signal.signal(number, lambda *_: setattr(server, "should_exit", True))
            url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            event("serving", f"serving {', '.join(pool.models)} on {url}", url=url)
            await server.serve([listener])
        finally:
            await pool.close()


def serve(recipes: Sequence[Recipe], keys: Mapping[str, str | None], settings: Settings) -> None:
    """Serve until SIGTERM or Ctrl-C.

    `keys` has each name's own key, if it has one. Raises `OSError`, `ValueError` and `LoadError`.
    """
    write_to_stderr(settings.log_format)
    return_large_blocks()
    asyncio.run(_serve(recipes, keys, settings))
