"""A model's projector with its caches: the tokens of a medium, and the embeddings of a span."""

from __future__ import annotations

import hashlib
import re
import threading
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from ..._safe.projector import Cancel, Chunks, ProjectorError, ProjectorHandle
from ..._safe.spans import FILLER, Encoded, Medium, Shape, Span
from ..._safe.tokenizer.vocab import VocabHandle
from ..._util.errors import Error
from ..._util.wording import worded

EMBEDDINGS_RAM = 2**28  # bytes
_KNOWN_MEDIA = 4096
_PREPARED_MEDIA = 8  # that wait to be encoded. Each can take 50 MB, and any other is prepared again.
_PROBE_SIDE = 1024  # pixels of the image that shows whether image_max_tokens is honoured


class _Layout(NamedTuple):
    """A medium's tokens. `content` is a hash of the pixels or samples, whatever file they came in."""

    content: bytes
    parts: list[list[int] | Shape]


class Projection:
    """A model and its contexts share one, and any thread may use it."""

    def __init__(self, projector: ProjectorHandle) -> None:
        self.projector = projector
        self._lock = threading.RLock()
        self._forget()
        projector.on_close = self._forget

    def _forget(self) -> None:
        """Drop a medium's layout. A finalizer may call this, so it takes no lock."""
        self._layouts: LRUCache[bytes, _Layout] = LRUCache(_KNOWN_MEDIA)
        self._prepared: LRUCache[bytes, Chunks] = LRUCache(_PREPARED_MEDIA)
        self._encoded: LRUCache[int, Encoded] = LRUCache(EMBEDDINGS_RAM, _size)

    def check(self, vocab: VocabHandle, image_max_tokens: int | None) -> None:
        """Refuse another model's projector.

        The engine compares only widths, so look at the tokens around a medium. Raises `ProjectorError`.
        """
        side = _PROBE_SIDE if image_max_tokens else 64
        probes: dict[str, NDArray[Any]] = {"image": np.zeros((side, side, 3), np.uint8)}
        probes["audio"] = np.zeros(max(0, self.projector.sample_rate), np.float32)
        if not self.projector.modalities:
            raise ProjectorError("the projector takes neither images nor audio")
        for kind in self.projector.modalities:
            parts = self.projector.split(probes[kind], f"a blank {kind}").parts
            around = [token for part in parts if not isinstance(part, Shape) for token in part]
            if min(around, default=0) < 0:
                raise ProjectorError("the projector is another model's: it needs tokens that this one lacks")
            marker = re.search(r"<[^<>\s]+>|\[[A-Z_]+\]", vocab.detokenize(around, True))
            if marker and (vocab.control | vocab.added).isdisjoint(around):
                raise ProjectorError(f"the projector is another model's: this one has no token {marker[0]}")
            n_tokens = sum(part.n_tokens for part in parts if isinstance(part, Shape))
            if kind == "image" and image_max_tokens and n_tokens > image_max_tokens:
                raise ValueError(
                    worded(
                        "`image_max_tokens={}` cannot be honoured: this projector does not shrink an image "
                        "to fit, and makes {:,} tokens of a square one",
                        image_max_tokens,
                        n_tokens,
                    )
                )

    def tokens(self, medium: Medium) -> list[int]:
        """Lay a medium out as tokens. Raises `ValueError` for a medium that cannot be read."""
        with self._lock:
            layout = self._layouts.get(medium.digest)
        layout = layout or self._prepare(medium)[0]
        extent = sum(part.n_tokens if isinstance(part, Shape) else len(part) for part in layout.parts)
        tokens: list[int] = []
        for index, part in enumerate(layout.parts):
            if isinstance(part, Shape):
                span = Span(_key(layout, index))
                span.shape, span.medium, span.chunk = part, medium, index
                span.offset, span.extent = len(tokens), extent
                tokens += [span, *[FILLER] * (part.n_tokens - 1)]
            else:
                tokens += part
        return tokens

    def encode(self, spans: list[Span], cancel: Cancel) -> dict[int, Encoded]:
        """Encode the spans, and return them by number. It stops short if it is cancelled. Raises `Error`."""
        found: dict[int, Encoded] = {}
        medium, chunks = None, None
        for span in spans:
            encoded = self._cached(span)
            if not encoded and not cancel.is_set():
                if not chunks or span.medium is not medium:
                    medium, chunks = span.medium, self._take_prepared(span.medium)
                encoded = self._encode(span, chunks, cancel)
            if not encoded:
                break
            found[int(span)] = encoded
        return found

    def _cached(self, span: Span) -> Encoded | None:
        with self._lock:
            return self._encoded.get(span)

    def _encode(self, span: Span, chunks: Chunks, cancel: Cancel) -> Encoded | None:
        with self.projector.encoding:
            encoded = self._cached(span)  # another context may have been at it
            encoded = encoded or self.projector.encode(chunks, span.chunk, cancel)
            if encoded and _size(encoded) <= EMBEDDINGS_RAM:
                with self._lock:
                    self._encoded[int(span)] = encoded
            return encoded

    def _take_prepared(self, medium: Medium) -> Chunks:
        with self._lock:
            chunks = self._prepared.pop(medium.digest, None)
        return chunks or self._prepare(medium, keep=False)[1]

    def _prepare(self, medium: Medium, keep: bool = True) -> tuple[_Layout, Chunks]:
        values = self._values(medium)
        content = hashlib.sha256(f"{medium.kind} {values.shape}".encode())
        content.update(np.ascontiguousarray(values).data)
        try:
            chunks = self.projector.split(values, medium.name)
        except Error as error:
            raise ValueError(*error.args) if type(error) is Error else error from None
        layout = _Layout(content.digest(), chunks.parts)
        with self._lock:
            self._layouts[medium.digest] = layout
            if keep and not self.projector.closed:
                self._prepared[medium.digest] = chunks
        return layout, chunks

    def _values(self, medium: Medium) -> NDArray[Any]:
        if medium.kind not in self.projector.modalities:
            raise ValueError(f"{medium.name} cannot be used: this model's projector takes no {medium.kind}")
        if medium.kind == "image":
            from . import pictures  # these two are slow to import

            return pictures.pixels(medium.data, medium.name)
        from . import sounds

        return sounds.samples(medium.data, self.projector.sample_rate, medium.name)


def _key(layout: _Layout, chunk: int) -> int:
    digest = hashlib.sha256(layout.content + str(chunk).encode()).digest()
    return FILLER - 1 - int.from_bytes(digest[:16], "little")


def _size(encoded: Encoded) -> int:
    return sum(array.nbytes for array in encoded)
