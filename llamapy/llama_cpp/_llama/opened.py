"""What a `Llama` has open: weights, which those over one file share, and a context or an embedder."""

from __future__ import annotations

import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import llamapy

from .errors import as_the_peers_errors

Options = dict[str, Any]

_loading = threading.Lock()
_weights: weakref.WeakValueDictionary[object, llamapy.Model] = weakref.WeakValueDictionary()


class Prompting(NamedTuple):
    """What a chat needs of a model: a template, by default the file's, and any projector's options."""

    template: str | None = None
    projector: Options | None = None


def shared_weights(path: Path, options: Options) -> llamapy.Model:
    """Load weights, unless another `Llama` has. The caller keeps the result, and never closes it."""
    status = path.stat()
    key = path.resolve(), status.st_mtime_ns, status.st_size, repr(options)
    with _loading, as_the_peers_errors():
        if (model := _weights.get(key)) is None:
            model = _weights[key] = llamapy.Model(path, **options)
        return model


class Opened:
    """Weights under one template.

    The context opens when it is first used. So a `Llama` that is made at import works in a forked child.
    """

    def __init__(self, weights: llamapy.Model, prompting: Prompting, options: Options) -> None:
        self.weights: llamapy.Model | None = weights
        self.prompting, self.options = prompting, options
        with as_the_peers_errors():
            self.model = weights.with_chat_template(prompting.template)
        self._lock = threading.Lock()
        self._context: llamapy.Context | None = None
        self._embedder: tuple[Options, llamapy.Embedder] | None = None

    def context(self) -> llamapy.Context:
        with self._lock, as_the_peers_errors():
            self._context = self._context or self.model.context(**self.options)
            return self._context

    def embedder(self, options: Options) -> llamapy.Embedder:
        with self._lock, as_the_peers_errors():
            if not self._embedder or self._embedder[0] != options:
                self._embedder = options, self.model.embedder(**options)
            return self._embedder[1]

    def close(self) -> None:
        with self._lock:
            for each in (self._context, self._embedder and self._embedder[1], self.model):
                if each:
                    each.close()
            self.weights, self.options, self._embedder = None, {}, None
