"""The server's log: one line for each request and each change of a model. It holds no prompt and no key."""

from __future__ import annotations

import json
import logging
import sys
import time
import warnings
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from typing import Any, Literal

from starlette.types import ASGIApp, Message, Receive, Scope, Send

import llamapy

from .._wire.generation import Piece, Started
from .._wire.jobs import Vectors
from .._wire.refusal import logger

LogFormat = Literal["text", "json"]

CLIENT_LEFT = 499
_RECORD = "llamapy.record"
_METHODS = {"GET", "HEAD", "POST", "DELETE", "OPTIONS"}


def event(name: str, message: str, level: int = logging.INFO, **fields: Any) -> None:
    logger.log(level, "%s", message, extra={"fields": {"event": name, **fields}})


class _Formatter(logging.Formatter):
    """Whatever a message holds, it is one line."""

    def __init__(self, form: LogFormat) -> None:
        super().__init__()
        self._form = form

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        message = record.getMessage().rstrip("\n")
        if (
            record.exc_info and record.exc_info[0]
        ):  # without the exception's message, which may quote a request
            message += f" ({record.exc_info[0].__name__})"
        if self._form == "json":
            fields = getattr(record, "fields", {"event": "message"})
            return json.dumps({"time": when, "level": record.levelname.lower(), **fields, "message": message})
        return f"{when} " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in message)


def write_to_stderr(form: LogFormat) -> None:
    """Send the log to stderr, in a process that is the server's own.

    Warnings, the engine and uvicorn share the format.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(form))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logger.setLevel(logging.INFO)
    warnings.showwarning = lambda message, *_where, **_file: event("warning", str(message), logging.WARNING)


@dataclass
class RequestRecord:
    """What is known of one request. Times are in seconds.

    `waited` is until the model took the request, which includes any load, and `queued` from then until it
    ran. `route` is the pattern of the route, since a client can put anything in a URL.
    """

    method: str
    route: str = "unknown"
    model: str | None = None
    status: int = CLIENT_LEFT
    error: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    waited: float | None = None
    queued: float | None = None
    first_token: float | None = None
    duration: float | None = None

    def __post_init__(self) -> None:
        self._began = time.monotonic()
        self.is_routine = False  # if it succeeds, it is not worth a line

    @property
    def age(self) -> float:
        return round(time.monotonic() - self._began, 3)

    def count(self, result: Any) -> None:
        if self.waited is None:
            self.waited = self.age
        if isinstance(result, Started):
            self.prompt_tokens = result.prompt_tokens
        elif isinstance(result, llamapy.Decision):
            self.prompt_tokens, self.cached_tokens = result.usage.prompt_tokens, result.usage.cached_tokens
        elif isinstance(result, Vectors):
            self.prompt_tokens = result.n_tokens
        elif isinstance(result, list) and result and isinstance(result[0], Piece):
            for ending in (piece.ending for piece in result if piece.ending):
                self.completion_tokens = (self.completion_tokens or 0) + ending.usage.completion_tokens
                if self.queued is None:  # the later choices find the first one's prompt in the cache
                    self.cached_tokens, self.queued = (
                        ending.usage.cached_tokens,
                        round(ending.timings.queued, 3),
                    )
                    self.first_token = self.first_token or round(
                        self.waited + self.queued + ending.timings.prompt, 3
                    )

    def write(self) -> None:
        if (self.is_routine and self.status < 400) or not logger.isEnabledFor(logging.INFO):
            return
        self.duration = self.age
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        rest = (f"{name}={value}" for name, value in fields.items() if name not in ("method", "route"))
        event("request", " ".join([self.method, self.route, *rest]), **fields)


def record_of(scope: Scope) -> RequestRecord:
    found: RequestRecord = scope[_RECORD]
    return found


class RequestLog:
    """Middleware that gives each request a `RequestRecord`, and writes it at the end."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record = scope[_RECORD] = RequestRecord(scope["method"] if scope["method"] in _METHODS else "OTHER")

        async def noting_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            record.write()
