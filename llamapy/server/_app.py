"""The routes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from datetime import datetime, timezone
from functools import partial
from importlib import resources

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

import llamapy

from .._wire import (
    base,
    chat,
    completions,
    decisions,
    messages,
    response_items,
    responses,
    systemone,
    tokens,
    vectors,
)
from .._wire.jobs import ServedModel
from .._wire.refusal import Json, Refusal
from ._exchange import Endpoint
from ._guard import Guard
from ._log import RequestLog, record_of
from ._service import IGNORED_HEADER, Service, error_response, json_response

_FORMS: dict[str, type[base.WireRequest]] = {
    "/v1/chat/completions": chat.ChatRequest,
    "/v1/chat/completions/input_tokens": chat.ChatCountRequest,
    "/v1/completions": completions.CompletionRequest,
    "/v1/responses": responses.ResponseRequest,
    "/v1/responses/input_tokens": responses.ResponseCountRequest,
    "/v1/embeddings": vectors.EmbeddingRequest,
    **dict.fromkeys(
        ("/v1/rerank", "/v2/rerank", "/rerank", "/v1/reranking", "/reranking"), vectors.RerankRequest
    ),
    "/v1/decisions": decisions.DecisionRequest,
    "/v1/systemone": systemone.SystemOneRequest,
    "/v1/messages": messages.MessageRequest,
    "/v1/messages/count_tokens": messages.CountRequest,
    "/tokenize": tokens.TokenizeRequest,
    "/detokenize": tokens.DetokenizeRequest,
}
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.js": ("page.js", "text/javascript"),
    "/markdown.js": ("markdown.js", "text/javascript"),
    "/page.css": ("page.css", "text/css"),
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(
    context: llamapy.Context,
    *,
    embedder: llamapy.Embedder | None = None,
    name: str | None = None,
    api_key: str | None = None,
    allow_origins: Iterable[str] = (),
    allow_hosts: Iterable[str] = (),
    max_requests: int = 128,
    max_body: int = 2**25,
) -> Starlette:
    """Make an ASGI app that serves `context` in this process, as `name`, by default that of its file.

    `embedder` serves embeddings or reranking, in place of one over the context's model. The rest are as the
    flags of `llamapy server`. The context and its model must stay open, and the app never closes them.
    """
    if not isinstance(context, llamapy.Context):
        raise TypeError(f"create_app takes a Context, from model.context(), not {type(context).__name__}")
    model = context.model
    served = ServedModel(model, lambda: context, lambda: embedder or model.embedder())
    served.open("context")
    hosts = {name or model.path.stem: served}
    guard = Guard(dict.fromkeys(hosts), api_key, allow_origins, allow_hosts)
    return app_for(Service(hosts, guard, max_requests, max_body))


class _Reports:
    """The routes that need no model to run."""

    def __init__(self, service: Service) -> None:
        self._service, self._created = service, int(time.time())

    def _described(self, name: str) -> Json:
        """Describe a model with the fields of both protocols, which do not clash."""
        openai = {"id": name, "object": "model", "created": self._created, "owned_by": "llamapy"}
        date = datetime.fromtimestamp(self._created, timezone.utc).isoformat()
        anthropic = {"type": "model", "display_name": name, "created_at": date, "lifecycle": "active"}
        return openai | anthropic | {"max_input_tokens": self._service.hosts[name].about.max_input_tokens}

    def models(self, request: Request) -> Response:
        names = self._service.guard.check(request)
        paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        date = datetime.fromtimestamp(self._created, timezone.utc).date().isoformat()
        typesafe = {"models": [{"name": name, "description": "", "release_date": date} for name in names]}
        return json_response(
            {"object": "list", "data": list(map(self._described, names)), **paging, **typesafe}
        )

    def model(self, request: Request) -> Response:
        name = self._service.find(request.path_params["name"], self._service.guard.check(request))
        return json_response(self._described(name))

    def _stored(self, request: Request) -> Json:
        key = request.path_params["id"]
        found = self._service.store.response(key)
        if not found or found["model"] not in self._service.guard.check(request):
            raise Refusal(404, f"Response with id {key!r:.100} not found.")
        return found

    def response(self, request: Request) -> Response:
        found = self._stored(request)
        if request.method == "DELETE":
            self._service.store.delete(found["id"])
            found = {"id": found["id"], "object": "response.deleted", "deleted": True}
        return json_response(found)

    def input_items(self, request: Request) -> Response:
        found = self._stored(request)
        items = self._service.store.inputs(found["id"], found["model"]) or []
        return json_response(response_items.page_of(found["id"], items, request.query_params))

    def health(self, request: Request) -> Response:
        service = self._service
        names = service.guard.names_for(request)
        are_down = [service.hosts[name].state == "down" for name in names or service.hosts]
        status = "down" if all(are_down) else "degraded" if any(are_down) else "ok"
        shown: Json = {"models": {name: self._health_of(name) for name in names}} if names else {}
        if names and names == service.guard.open_names and not service.guard.is_operator(request):
            shown["has_keys"] = True  # so that the page offers to take one
        return json_response({"status": status, **shown}, 503 if status == "down" else 200)

    def _health_of(self, name: str) -> Json:
        host = self._service.hosts[name]
        load = {"state": host.state, "requests": self._service.n_open[name], "restarts": host.restarts}
        return load | asdict(host.about)

    def metrics(self, request: Request) -> Response:
        if not self._service.guard.is_operator(request):
            raise Refusal(403, "/metrics needs the server's own key; see --api-key", "permission_denied")
        text = prometheus_client.generate_latest(self._service.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)


def _page_file(name: str, media_type: str, request: Request) -> Response:
    content = (resources.files(__package__) / "page" / name).read_bytes()
    return Response(content, headers=_PAGE_HEADERS, media_type=media_type)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}")
    assert isinstance(error, Refusal)
    return error_response(request, error)


def app_for(service: Service) -> Starlette:
    guard, reports = service.guard, _Reports(service)

    def route(path: str, answer: Callable[[Request], Response], *methods: str) -> Route:
        is_public = path == "/health" or path in _PAGE

        async def endpoint(request: Request) -> Response:
            record = record_of(request.scope)
            record.route, record.is_routine = path, is_public or path == "/metrics"
            (guard.check_source if is_public else guard.check)(request)
            return answer(request)

        return Route(path, endpoint, methods=["GET", *methods])

    routes = [Route(path, Endpoint(service, path, form), methods=["POST"]) for path, form in _FORMS.items()]
    routes += [route("/v1/models", reports.models), route("/v1/models/{name:path}", reports.model)]
    routes += [route("/v1/responses/{id}", reports.response, "DELETE")]
    routes += [route("/v1/responses/{id}/input_items", reports.input_items)]
    routes += [route("/health", reports.health), route("/metrics", reports.metrics)]
    routes += [route(path, partial(_page_file, *file)) for path, file in _PAGE.items()]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=guard.origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=[IGNORED_HEADER],
    )
    return Starlette(
        routes=routes,
        middleware=[Middleware(RequestLog), *([cors] if guard.origins else [])],
        exception_handlers={Refusal: _refuse, HTTPException: _refuse},
    )
