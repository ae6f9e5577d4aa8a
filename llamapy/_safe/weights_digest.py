"""Hashes every byte of a file's weights, once for each version of the file."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from .._util.atomic import atomic
from .._util.files import cache_folder

_CHUNK = 2**22  # bytes
_WORTH_REMEMBERING = 2**26  # bytes. A smaller file is hashed again in a moment.


class Stamp(NamedTuple):
    """What changes whenever a file is written or replaced."""

    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(path: Path) -> Stamp:
        status = path.stat()
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class Extent(Protocol):
    @property
    def path(self) -> Path: ...
    @property
    def offset(self) -> int: ...
    @property
    def size(self) -> int: ...


def are_unchanged(stamps: Mapping[Path, Stamp]) -> bool:
    try:
        return all(Stamp.of(path) == stamp for path, stamp in stamps.items())
    except OSError:
        return False


def digest_of(tensors: Sequence[Extent], stamps: Mapping[Path, Stamp]) -> str:
    """Hash these tensors as they were when their files had these stamps.

    If a file has changed since, the result stands for the stamps, and so matches no other file's.
    """
    version = hashlib.sha256(repr(list(stamps.values())).encode()).hexdigest()
    note = cache_folder() / "digests" / version
    with suppress(OSError):
        return note.read_text("ascii")
    digest = hashlib.sha256()
    try:
        for tensor in tensors if are_unchanged(stamps) else ():
            with tensor.path.open("rb") as file:
                file.seek(tensor.offset)
                for start in range(0, tensor.size, _CHUNK):
                    digest.update(file.read(min(_CHUNK, tensor.size - start)))
    except OSError:
        return version
    if not are_unchanged(stamps):
        return version
    with suppress(OSError):
        if sum(stamp.size for stamp in stamps.values()) >= _WORTH_REMEMBERING:
            note.parent.mkdir(parents=True, exist_ok=True)
            with atomic(note) as scratch:
                scratch.write_text(digest.hexdigest(), "ascii")
    return digest.hexdigest()
