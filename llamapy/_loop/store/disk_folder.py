"""The conversations in a `cache_dir`, which other processes may be using too.

No lock between them is needed. A file appears whole, by a rename, and never changes. One that another process
has deleted or that fails its checksum is only a conversation that is not stored.
"""

from __future__ import annotations

import functools
import hashlib
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..._util.wording import worded
from ..step import Limits
from . import disk_file
from .conversation import Conversation, pack, resume_point
from .disk_file import Parts
from .disk_index import DiskIndex, Neighbour
from .disk_listing import FolderListing, is_ours

_SUFFIX = ".llamapy-cache"
# A name starts with its group: the key, and a hash of this many tokens, which no lookup is for fewer than.
_OPENING = 16
_GROUP = 25  # characters


class DiskFolder:
    """Stores conversations as files, and finds them. Raises `OSError` if the folder cannot be made.

    `key_for` hashes all that a file depends on, given the name of its adapters. Any thread may call any
    method. A file's head is read once, and only when a conversation of its group is stored or looked for.
    """

    def __init__(self, path: Path, limit: int, key_for: Callable[[str], bytes], limits: Limits) -> None:
        path.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError(worded("`cache_dir` cannot be written to: {}", path))
        self.path, self.limit = path, limit
        self._key_for, self._limits = functools.lru_cache(key_for), limits
        self._index = DiskIndex()
        self._unread: dict[str, set[str]] = {}  # by group
        self._listing = FolderListing(path, self._note_new, self._note_gone)
        self._lock = threading.RLock()  # for those two. It is not held while any state is read or written.

    def free_bytes(self) -> int:
        with self._lock:
            self._listing.refresh()
            return self.limit - self._listing.n_bytes

    def holds(self, adapters: str, packed: bytes) -> bool:
        """Tell whether a known file lets a prompt go on from these tokens. It does not touch the disk."""
        near = self._index.neighbours(self._key_for(adapters), packed)
        return any(self._n_usable(each) == len(packed) // 8 for each in near)

    def find(self, adapters: str, tokens: list[int], least: int) -> Conversation | None:
        """Read the conversation that saves the most of these tokens, if that is `least` or more."""
        key = self._key_for(adapters)
        usable = [each for each in self._neighbours(key, pack(tokens)) if self._n_usable(each) >= least]
        for name, _, n_matched in sorted(usable, key=lambda each: (-self._n_usable(each), each.head.length)):
            try:
                with self._opened(name) as (file, size):
                    found = disk_file.read(file, key, size, adapters)
            except (OSError, ValueError):
                self._index.discard(name)
                continue
            self._mark_used(name)
            found.tokens[:n_matched] = map(int, tokens[:n_matched])  # with the whole numbers of their spans
            return found
        return None

    def store(self, conversation: Conversation) -> None:
        """Write a conversation, in place of the files that it serves for. Raises `OSError`."""
        head, parts = disk_file.parts_of(self._key_for(conversation.adapters), conversation)
        if disk_file.size_of(parts) > self.limit:
            return
        near = self._neighbours(head.key, head.packed)
        if serving := [each.name for each in near if self._n_usable(each) == head.length]:
            self._mark_used(serving[0])
            return
        name = _name_of(head.key, head.packed)
        self._write(name, parts)
        with self._lock:
            if self._listing.look_at(name):
                self._index.add(name, head)
                for each in near:
                    if resume_point(head, each.n_matched, self._limits).length == each.head.length:
                        self._listing.delete(each.name)
            self._listing.refresh()  # others may have written meanwhile
            self._listing.shrink_to(self.limit)

    def _write(self, name: str, parts: Parts) -> None:
        partial = self.path / f"{name}.{secrets.token_hex(8)}"
        try:
            with self._lock:
                self._listing.shrink_to(self.limit - disk_file.size_of(parts))
                with self._listing.own_change():
                    self.path.mkdir(0o700, parents=True, exist_ok=True)
                    partial.touch(0o600, exist_ok=False)
            with suppress(FileNotFoundError):  # another process needed the room
                with partial.open("rb+") as file:
                    disk_file.write(file, parts)
                with self._lock, self._listing.own_change():
                    partial.replace(self.path / name)
        finally:
            with self._lock:
                self._listing.delete(partial.name)

    def _n_usable(self, neighbour: Neighbour) -> int:
        return resume_point(neighbour.head, neighbour.n_matched, self._limits).length

    def _neighbours(self, key: bytes, packed: bytes) -> list[Neighbour]:
        """Bring the index up to date for the group of these tokens, and ask it."""
        with self._lock:
            self._listing.refresh()
            for name in self._unread.pop(_name_of(key, packed)[:_GROUP], ()):
                with suppress(OSError, ValueError), self._opened(name) as (file, size):
                    head = disk_file.read_head(file, key, size)
                    if _name_of(key, head.packed) == name:
                        self._index.add(name, head)
        return self._index.neighbours(key, packed)

    def _note_new(self, name: str) -> None:
        if name.endswith(_SUFFIX):
            self._unread.setdefault(name[:_GROUP], set()).add(name)

    def _note_gone(self, name: str) -> None:
        self._index.discard(name)
        if unread := self._unread.pop(name[:_GROUP], None):
            unread.discard(name)
        if unread:
            self._unread[name[:_GROUP]] = unread

    @contextmanager
    def _opened(self, name: str) -> Iterator[tuple[BinaryIO, int]]:
        status = (self.path / name).lstat()
        if not is_ours(status):
            raise PermissionError(name)
        with (self.path / name).open("rb") as file:
            yield file, status.st_size

    def _mark_used(self, name: str) -> None:
        with suppress(OSError):
            os.utime(self.path / name)


def _name_of(key: bytes, packed: bytes) -> str:
    opening, whole = (hashlib.sha256(each).hexdigest() for each in (packed[: 8 * _OPENING], packed))
    return f"{key.hex()[:16]}-{opening[:8]}{whole[:24]}{_SUFFIX}"
