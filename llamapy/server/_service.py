"""What the routes share: the models, the limits on requests, and the stored responses."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from .._wire import base
from .._wire.jobs import ModelHost
from .._wire.refusal import Json, Refusal
from .._wire.store import ResponseStore
from ._bodies import Bodies
from ._guard import Guard
from ._log import event, record_of
from ._metrics import Metrics

IGNORED_HEADER = "x-llamapy-ignored"
_MAX_REPORTED = 256  # different ignored fields that get a line in the log
_MAX_IN_HEADER = 16


@dataclass
class Service:
    hosts: Mapping[str, ModelHost]
    guard: Guard
    max_requests: int
    max_body: int
    n_open: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        if min(self.max_requests, self.max_body) < 1:
            raise ValueError("the limits on requests and on a body must be 1 or more")
        self.n_open = dict.fromkeys(self.hosts, 0)
        self.metrics = Metrics(self.hosts, self.n_open)
        self.bodies = Bodies(self.max_body, self.max_requests)
        self.store = ResponseStore()
        self._reported: set[str] = set()

    def find(self, asked: str, allowed: list[str]) -> str:
        """Find the model that a request names. One that it is not `allowed` seems not to exist.

        A lone model answers to any name, since some clients have one built in.
        """
        if len(self.hosts) == 1 or (len(allowed) == 1 and not asked):
            return allowed[0]
        if asked not in allowed:
            message = f"there is no model {asked!r:.200}; the models are {', '.join(allowed)}"
            raise Refusal(404, message, "model_not_found", "model")
        return asked

    def report_ignored(self, names: list[str]) -> dict[str, str]:
        """Log each name the first time, and return the header that tells the client."""
        safe = list(dict.fromkeys(quote(name[:64], errors="replace") for name in names))[:_MAX_IN_HEADER]
        for name in safe:
            if name not in self._reported and len(self._reported) < _MAX_REPORTED:
                self._reported.add(name)
                event("ignored", f"a client sends {name}, which is ignored", logging.WARNING, field=name)
        return {IGNORED_HEADER: ", ".join(safe)} if safe else {}


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(base.dumps(value), status, headers, "application/json")


def error_response(request: Request, refusal: Refusal) -> Response:
    record_of(request.scope).error = refusal.code
    is_anthropics = "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers
    body = refusal.for_anthropic() if is_anthropics else refusal.for_openai()
    return json_response(body, refusal.status, refusal.headers)
