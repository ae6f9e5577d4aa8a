"""What /metrics reports. Its labels are only routes, statuses and the names of the served models."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

import llamapy

from .._wire.generation import Piece, Started
from .._wire.jobs import ModelHost, Vectors

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_OF_THE_CACHE = {
    "tokens": "Tokens in the cache.",
    "capacity": "Tokens that it has room for, before it must grow or evict.",
    "evictions": "Conversations that have had to leave it, since the model was loaded.",
    "stored_bytes": "Host memory that evicted conversations take.",
}


def _cache_figure(host: ModelHost, field: str) -> int:
    return int(getattr(host.gauges.cache, field))


class Metrics:
    def __init__(self, hosts: Mapping[str, ModelHost], n_open: Mapping[str, int]) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "llamapy", "registry": self.registry}
        labels = ["route", "model", "status"]
        self.requests = Counter("requests", "Requests that ended. 499 is a client that left.", labels, **own)
        self._tokens = Counter("tokens", "Tokens of prompts and of whole replies.", ["model", "kind"], **own)
        self.first_token = Histogram(
            "first_token_seconds", "To a stream's first token.", ["model"], buckets=_SECONDS, **own
        )
        self.seconds = Histogram("request_seconds", "To a request's end.", ["model"], buckets=_SECONDS, **own)
        opened = Gauge("open_requests", "Requests that run or wait.", ["model"], **own)
        ready = Gauge("model_ready", "Whether the model is loaded.", ["model"], **own)
        restarts = Gauge("model_restarts", "How often its process has died.", ["model"], **own)
        cache = {
            field: Gauge(f"cache_{field}", text, ["model"], **own) for field, text in _OF_THE_CACHE.items()
        }

        def watch(name: str, host: ModelHost) -> None:
            for field, gauge in cache.items():
                gauge.labels(name).set_function(partial(_cache_figure, host, field))
            opened.labels(name).set_function(lambda: n_open[name])
            ready.labels(name).set_function(lambda: host.state == "ready")
            restarts.labels(name).set_function(lambda: host.restarts)

        for name, host in hosts.items():
            watch(name, host)

    def count(self, model: str, result: Any) -> None:
        if isinstance(result, Started):
            self._tokens.labels(model, "prompt").inc(result.prompt_tokens)
        elif isinstance(result, llamapy.Decision):
            self._tokens.labels(model, "prompt").inc(result.usage.prompt_tokens)
            self._tokens.labels(model, "cached").inc(result.usage.cached_tokens)
        elif isinstance(result, Vectors):
            self._tokens.labels(model, "embedded").inc(result.n_tokens)
        elif isinstance(result, list) and result and isinstance(result[0], Piece):
            for usage in (piece.ending.usage for piece in result if piece.ending):
                self._tokens.labels(model, "cached").inc(usage.cached_tokens)
                self._tokens.labels(model, "completion").inc(usage.completion_tokens)
                self._tokens.labels(model, "drafted").inc(usage.draft_tokens)
                self._tokens.labels(model, "accepted").inc(usage.accepted_tokens)
