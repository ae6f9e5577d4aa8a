"""Responses that later requests can refer to. They are kept in memory, within a size and an age."""

from __future__ import annotations

import json
import threading
from typing import Any, NamedTuple

import cachetools

from .refusal import Json

MAX_BYTES = 2**27
MAX_IDLE = 24 * 3600  # seconds since it was last used
_OVERHEAD = 512  # bytes that an entry takes besides its text


class _Entry(NamedTuple):
    model: str
    text: str


class ResponseStore:
    """A response and the conversation that led to it are kept apart, since only the second can be large."""

    def __init__(self, max_bytes: int = MAX_BYTES, max_idle: float = MAX_IDLE) -> None:
        self._entries: cachetools.TTLCache[tuple[str, str], _Entry] = cachetools.TTLCache(
            max_bytes, max_idle, getsizeof=lambda entry: len(entry.text) + _OVERHEAD
        )
        self._lock = threading.Lock()

    def add(self, model: str, response: Json, inputs: list[Json]) -> None:
        for kind, value in (("inputs", inputs), ("response", response), ("output", response["output"])):
            entry = _Entry(model, json.dumps(value))
            with self._lock:
                if self._entries.getsizeof(entry) <= self._entries.maxsize:
                    self._entries[response["id"], kind] = entry

    def _get(self, response_id: str, kind: str, model: str | None) -> Any:
        with self._lock:
            entry = self._entries.get((response_id, kind))
            if entry is None or model not in (None, entry.model):
                return None
            self._entries[response_id, kind] = entry  # its age starts again
        return json.loads(entry.text)

    def response(self, response_id: str) -> Json | None:
        found: Json | None = self._get(response_id, "response", None)
        return found

    def output(self, response_id: str, model: str) -> list[Json] | None:
        """Return a stored response's output, or None if it is gone, or if another model made it."""
        found: list[Json] | None = self._get(response_id, "output", model)
        return found

    def inputs(self, response_id: str, model: str) -> list[Json] | None:
        found: list[Json] | None = self._get(response_id, "inputs", model)
        return found

    def conversation(self, response_id: str, model: str) -> list[Json] | None:
        inputs, output = self.inputs(response_id, model), self.output(response_id, model)
        return None if inputs is None or output is None else [*inputs, *output]

    def delete(self, response_id: str) -> None:
        with self._lock:
            for kind in ("inputs", "response", "output"):
                self._entries.pop((response_id, kind), None)
