"""Paths as users give them, and the cache folder."""

from __future__ import annotations

import ctypes
import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

StrPath = str | os.PathLike[str]


def expanded(path: StrPath) -> Path:
    """Expand `~`, but not in a name such as "~draft.gguf", which Windows would take for a user's."""
    given = Path(path)
    if sys.platform == "win32" and given.parts[:1] != ("~",):
        return given
    return Path(os.path.expanduser(given))  # noqa: PTH111 - Path's raises if there is no such user


def user_path(path: StrPath) -> Path:
    """Expand `~` and make the path absolute. Links stay, since a hub cache names its shards only by them."""
    return expanded(path).absolute()


def missing(path: Path, what: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"No such {what}", str(path))


@contextmanager
def in_use_on_windows(path: Path) -> Iterator[None]:
    """Name the usual cause when Windows refuses to change a file, for which it says only "access denied"."""
    try:
        yield
    except PermissionError as error:
        if sys.platform != "win32" or not os.access(path, os.W_OK):
            raise
        reason = "The file is in use. Close the model or the program that has it open"
        raise PermissionError(errno.EACCES, reason, str(path)) from error


def for_cpp_streams(path: Path) -> bytes:
    """Name an existing file for C++'s streams, which on Windows may take only its short, ASCII name."""
    if sys.platform == "win32" and not str(path).isascii():
        short = ctypes.create_unicode_buffer(2**15)
        if ctypes.windll.kernel32.GetShortPathNameW(str(path), short, len(short)):
            return os.fsencode(short.value)
    return os.fsencode(path)


def cache_folder() -> Path:
    """Return llamapy's cache folder, which vendor/conda.cmake uses too."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return user_path(os.environ.get("LLAMAPY_CACHE") or Path(shared, "llamapy"))
