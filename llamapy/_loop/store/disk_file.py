"""The file of one conversation in `cache_dir`. docs/contributing.md describes the format.

It is only a cache, so a file that cannot be read is passed over, and never migrated.
"""

from __future__ import annotations

import hashlib
import json
import struct
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from ..._safe.spans import Placed, Spans
from ..cache.edits import Snapshot
from .conversation import Conversation

Parts = list[bytes | bytearray | memoryview]

_START = struct.Struct("<8s32sII")  # the magic, the key, the size of the JSON, and the number of tokens
_MAGIC = b"LLAMAPC2"
_CHECKSUM = 32


class _Outline(NamedTuple):
    """A snapshot without its bytes."""

    length: int
    mrope_offset: int
    size: int
    mtp_size: int


@dataclass(frozen=True)
class Head:
    """All of a file but the engine's state."""

    key: bytes
    packed: bytes  # the tokens
    spans: Spans
    snapshots: list[_Outline]  # that of the whole conversation, and then its checkpoints

    @property
    def length(self) -> int:
        return len(self.packed) // 8

    @property
    def checkpoints(self) -> list[Snapshot]:
        return [Snapshot(each.length) for each in self.snapshots[1:]]


def parts_of(key: bytes, conversation: Conversation) -> tuple[Head, Parts]:
    """Lay a conversation out for `write`, with no copy of its state."""
    outlines, states = [], Parts()
    for each in [conversation.snapshot, *conversation.checkpoints]:
        states += [each.state or b"", each.mtp_state or b""]
        outlines.append(_Outline(each.length, each.mrope_offset, *map(len, states[-2:])))
    head = Head(key, conversation.packed, conversation.spans, outlines)
    described = json.dumps([head.spans, outlines]).encode()
    return head, [_START.pack(_MAGIC, key, len(described), head.length) + described + head.packed, *states]


def size_of(parts: Parts) -> int:
    return sum(map(len, parts)) + _CHECKSUM


def write(file: BinaryIO, parts: Parts) -> None:
    checksum = hashlib.sha256()
    for part in parts:
        checksum.update(part)
        file.write(part)
    file.write(checksum.digest())


def read_head(file: BinaryIO, key: bytes, file_size: int) -> Head:
    """Read a file's head. Raises `ValueError` unless it has this key, and its parts add up to its size."""
    try:
        magic, found_key, n_described, n_tokens = _START.unpack(file.read(_START.size))
        n_head = _START.size + n_described + 8 * n_tokens
        if (magic, found_key) != (_MAGIC, key) or n_head > file_size:
            raise ValueError("it is not this context's")
        spans, snapshots = json.loads(file.read(n_described))
        head = Head(
            key,
            file.read(8 * n_tokens),
            Spans(Placed(*map(int, each)) for each in spans),
            [_Outline(*map(int, each)) for each in snapshots],
        )
        if n_head + sum(each.size + each.mtp_size for each in head.snapshots) + _CHECKSUM != file_size:
            raise ValueError("it is cut short")
    except (struct.error, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(error) from None
    if not head.snapshots or head.snapshots[0].length != n_tokens:
        raise ValueError("it is damaged")
    return head


def read(file: BinaryIO, key: bytes, file_size: int, adapters: str) -> Conversation:
    """Read a whole file. Raises `ValueError`."""
    head = read_head(file, key, file_size)
    start = file.tell()
    file.seek(0)
    data = memoryview(file.read())
    if hashlib.sha256(data[:-_CHECKSUM]).digest() != data[-_CHECKSUM:]:
        raise ValueError("its checksum is wrong")
    snapshots = []
    for length, offset, size, mtp_size in head.snapshots:
        middle, end = start + size, start + size + mtp_size
        snapshot = Snapshot(length, data[start:middle], mrope_offset=offset, mtp_state=data[middle:end])
        snapshots.append(snapshot)
        start = end
    for checkpoint in snapshots[1:]:  # they outlive the restore, and a view would keep the whole file
        checkpoint.state, checkpoint.mtp_state = bytearray(checkpoint.state or b""), None
    tokens = np.frombuffer(head.packed, "<i8").tolist()
    return Conversation(adapters, tokens, snapshots[0], snapshots[1:], head.spans, len(tokens))
