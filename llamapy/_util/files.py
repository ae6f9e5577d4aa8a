"""Paths as users give them, and the cache folder."""

from __future__ import annotations

import errno
import os
from pathlib import Path

StrPath = str | os.PathLike[str]


def user_path(path: StrPath) -> Path:
    """Expand `~` and make the path absolute. Links stay, since a hub cache names its shards only by them."""
    return Path(os.path.expanduser(Path(path))).absolute()  # noqa: PTH111 - Path's raises on "~name.gguf"


def missing(path: Path, what: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"No such {what}", str(path))


def cache_folder() -> Path:
    """Return llamapy's cache folder, which vendor/conda.cmake uses too."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return user_path(os.environ.get("LLAMAPY_CACHE") or Path(shared, "llamapy"))
