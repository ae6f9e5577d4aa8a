"""Paths as users give them, the cache folder, and files that appear whole or not at all."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def user_path(path: StrPath) -> Path:
    """Expand `~` and anchor the path, but keep links: a hub cache names its shards only by them."""
    return Path(os.path.expanduser(Path(path))).absolute()  # noqa: PTH111 - Path's raises on "~name.gguf"


def missing(path: Path, what: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"No such {what}", str(path))


def cache_folder() -> Path:
    """The same folder as in vendor/conda.cmake."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return user_path(os.environ.get("LLAMAPY_CACHE") or Path(shared, "llamapy"))


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A new empty file on the same file system as `path`, removed afterwards."""
    if not path.parent.is_dir():
        raise missing(path.parent, "folder")
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder", str(path))
    scratch = path.with_name(f".llamapy-{secrets.token_hex(8)}.tmp")
    try:
        scratch.touch(exist_ok=False)
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A file to write, which replaces `path` on success. Whoever has the old one mapped keeps it."""
    with scratch_beside(path) as scratch:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
