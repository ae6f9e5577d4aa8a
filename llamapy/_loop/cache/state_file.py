"""The file of a saved sequence. docs/contributing.md describes the format."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..._safe.spans import Medium, Modality
from ..._util.atomic import atomic
from ..._util.errors import StateError

MAGIC = b"LLAMAPYS"
TEXT_VERSION, MEDIA_VERSION = 1, 2  # a sequence without media is written so that every release can read it

_START = struct.Struct("<8sI")
_HEADER = struct.Struct("<8sI32s32sIIQ")  # then the model, the setting, and the three counts
_MEDIUM = struct.Struct("<IIIQ")  # its first token, the number of them, its kind, and its size
_KINDS: tuple[Modality, ...] = ("image", "audio")
_CHECKSUM = 32
_UNEVEN = "it is damaged: its parts do not add up to its size"


@dataclass(frozen=True)
class Saved:
    """A file's content. `logits` and `state` are valid only where the hash `setting` is the same."""

    model: bytes
    setting: bytes
    tokens: list[int]
    logits: NDArray[np.float32]
    state: memoryview
    media: Sequence[tuple[range, Medium]] = ()  # each with the indices of its tokens, in order


def write(path: Path, saved: Saved) -> None:
    counts = len(saved.tokens), len(saved.logits), len(saved.state)
    version = MEDIA_VERSION if saved.media else TEXT_VERSION
    parts: list[bytes | memoryview] = [_HEADER.pack(MAGIC, version, saved.model, saved.setting, *counts)]
    parts += [np.array(saved.tokens, "<i4").tobytes(), saved.logits.astype("<f4").tobytes(), saved.state]
    for cells, medium in saved.media:
        parts += [
            _MEDIUM.pack(cells.start, len(cells), _KINDS.index(medium.kind), len(medium.data)),
            medium.data,
        ]
    checksum = hashlib.sha256()
    with atomic(path) as scratch, scratch.open("wb") as file:
        for part in parts:
            checksum.update(part)
            file.write(part)
        file.write(checksum.digest())


def read(path: Path) -> Saved:
    """Read a saved sequence. Raises `StateError` and `OSError`."""
    try:
        with path.open("rb") as file:
            _check_start(file.read(_START.size))  # before reading what may be a whole model
            file.seek(0)
            return parse(file.read())
    except StateError as error:
        raise StateError(f"cannot load {path}: {error}") from None


def _check_start(data: bytes) -> None:
    if len(data) < _START.size or not data.startswith(MAGIC):
        raise StateError("it is not a saved sequence")
    if (version := _START.unpack_from(data)[1]) not in (TEXT_VERSION, MEDIA_VERSION):
        raise StateError(f"it has format version {version}, and this llamapy reads versions 1 and 2")


def parse(data: bytes) -> Saved:
    _check_start(data)
    body = memoryview(data)[:-_CHECKSUM]
    if len(body) < _HEADER.size or hashlib.sha256(body).digest() != data[-_CHECKSUM:]:
        raise StateError("it is truncated or damaged: its checksum is wrong")
    _, version, model, setting, n_tokens, n_logits, state_size = _HEADER.unpack_from(body)
    logits_at = _HEADER.size + 4 * n_tokens
    state_at = logits_at + 4 * n_logits
    media_at = state_at + state_size
    if media_at > len(body) or (media_at < len(body)) != (version == MEDIA_VERSION):
        raise StateError(_UNEVEN)
    tokens = np.frombuffer(body, "<i4", n_tokens, _HEADER.size).tolist()
    logits = np.frombuffer(body, "<f4", n_logits, logits_at).astype(np.float32)
    return Saved(model, setting, tokens, logits, body[state_at:media_at], _media(body[media_at:], n_tokens))


def _media(rest: memoryview, n_tokens: int) -> list[tuple[range, Medium]]:
    found, end = [], 0
    while rest:
        if len(rest) < _MEDIUM.size:
            raise StateError(_UNEVEN)
        start, count, kind, size = _MEDIUM.unpack_from(rest)
        data, rest = rest[_MEDIUM.size :][:size], rest[_MEDIUM.size + size :]
        if len(data) < size or kind >= len(_KINDS) or not end <= start < start + count <= n_tokens:
            raise StateError(_UNEVEN)
        end = start + count
        found.append((range(start, end), Medium(_KINDS[kind], bytes(data), f"its {_KINDS[kind]}")))
    return found
