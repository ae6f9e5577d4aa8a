"""Images and sounds among tokens.

A projector turns a medium into spans of embeddings, with some tokens around them. In a list of tokens, a span
is one negative number, made from its content, and then `FILLER` for each further cell. So prompts with media
are compared, counted and cached as any others are.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Modality = Literal["image", "audio"]

FILLER = -1


@dataclass(frozen=True, eq=False)
class Medium:
    """The bytes of a file. `name` says where it came from, for errors."""

    kind: Modality
    data: bytes = field(repr=False)
    name: str

    @cached_property
    def digest(self) -> bytes:
        return self.kind.encode() + hashlib.sha256(self.data).digest()


class Shape(NamedTuple):
    """The size of a span. Under M-RoPE, a span takes fewer positions than it has tokens."""

    n_tokens: int
    n_positions: int
    is_causal: bool


class Span(int):
    """The first cell of a medium's chunk number `chunk`.

    The medium has `extent` tokens in all, and `offset` of them come before this one.
    """

    shape: Shape
    medium: Medium
    chunk: int
    offset: int
    extent: int


class Encoded(NamedTuple):
    """A span's embeddings. Its four positions for each are `origin + start * moves`."""

    embeddings: NDArray[np.float32]
    origin: NDArray[np.int32]
    moves: NDArray[np.int32]


class Placed(NamedTuple):
    """The cells of a span. After it, a token's position is its index minus `mrope_offset`."""

    start: int
    end: int
    mrope_offset: int


class Spans(tuple[Placed, ...]):
    """Where the spans of some tokens are. It does not keep their media alive."""

    @staticmethod
    def of(tokens: list[int]) -> Spans:
        placed, mrope_offset = [], 0
        for start, span in spans_in(tokens):
            mrope_offset += span.shape.n_tokens - span.shape.n_positions
            placed.append(Placed(start, start + span.shape.n_tokens, mrope_offset))
        return Spans(placed)

    def up_to(self, length: int) -> Spans:
        return Spans(each for each in self if each.end <= length) if self else self

    def mrope_offset(self, length: int) -> int:
        """Say how far the position of the token after the first `length` is behind its index."""
        return next((each.mrope_offset for each in reversed(self) if each.end <= length), 0) if self else 0

    def next_start(self, length: int) -> int | None:
        return next((each.start for each in self if each.start >= length), None)

    def round_down(self, length: int) -> int:
        """Return the nearest length that cuts no span."""
        return next((each.start for each in self if each.start < length < each.end), length)

    def round_up(self, length: int) -> int:
        return next((each.end for each in self if each.start < length < each.end), length)


def spans_in(tokens: list[int]) -> Iterator[tuple[int, Span]]:
    if min(tokens, default=0) < 0:
        yield from ((index, token) for index, token in enumerate(tokens) if isinstance(token, Span))


def media_in(tokens: list[int]) -> list[tuple[range, Medium]]:
    """List each medium, and the indices of its tokens."""
    found = {
        range(index - span.offset, index - span.offset + span.extent): span.medium
        for index, span in spans_in(tokens)
    }
    return list(found.items())


def text_tokens(tokens: list[int]) -> list[int]:
    return [token for token in tokens if token >= 0]


def for_users(tokens: list[int]) -> list[int]:
    """Copy the tokens as users see them, with `FILLER` for every cell of a span."""
    return [token if token >= 0 else FILLER for token in tokens]
