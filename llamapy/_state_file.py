"""The file of a saved sequence. docs/saved-sequences.md describes the format."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ._atomic import atomic
from ._errors import StateError

MAGIC = b"LLAMAPYS"
VERSION = 1

_START = struct.Struct("<8sI")
_HEADER = struct.Struct("<8sI32s32sIIQ")  # then the model, the setting, and the three counts
_CHECKSUM = 32


@dataclass(frozen=True)
class Saved:
    """`model` and `setting` are hashes. `logits` and `state` are of use only under the same `setting`."""

    model: bytes
    setting: bytes
    tokens: list[int]
    logits: NDArray[np.float32]
    state: memoryview


def write(path: Path, saved: Saved) -> None:
    counts = len(saved.tokens), len(saved.logits), len(saved.state)
    parts: list[bytes | memoryview] = [_HEADER.pack(MAGIC, VERSION, saved.model, saved.setting, *counts)]
    parts += [np.array(saved.tokens, "<i4").tobytes(), saved.logits.astype("<f4").tobytes(), saved.state]
    checksum = hashlib.sha256()
    with atomic(path) as scratch, scratch.open("wb") as file:
        for part in parts:
            checksum.update(part)
            file.write(part)
        file.write(checksum.digest())


def read(path: Path) -> Saved:
    """Raises `StateError` and `OSError`."""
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
    if (version := _START.unpack_from(data)[1]) != VERSION:
        raise StateError(f"it has format version {version}, and this llamapy reads version {VERSION}")


def parse(data: bytes) -> Saved:
    _check_start(data)
    body = memoryview(data)[:-_CHECKSUM]
    if len(body) < _HEADER.size or hashlib.sha256(body).digest() != data[-_CHECKSUM:]:
        raise StateError("it is truncated or damaged: its checksum is wrong")
    _, _, model, setting, n_tokens, n_logits, state_size = _HEADER.unpack_from(body)
    logits_at = _HEADER.size + 4 * n_tokens
    state_at = logits_at + 4 * n_logits
    if state_at + state_size != len(body):
        raise StateError("it is damaged: its parts do not add up to its size")
    tokens = np.frombuffer(body, "<i4", n_tokens, _HEADER.size).tolist()
    logits = np.frombuffer(body, "<f4", n_logits, logits_at).astype(np.float32)
    return Saved(model, setting, tokens, logits, body[state_at:])
