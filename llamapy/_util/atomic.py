"""Writes files so that they appear whole or not at all."""

from __future__ import annotations

import errno
import functools
import os
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .files import in_use_on_windows, missing

_SCRATCH = ".llamapy-{}.tmp"
_ABANDONED = 24 * 3600  # seconds since a scratch file was last written


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a file to write, which replaces `path` on success. Whoever has the old one mapped keeps it.

    The old file's mode and owner carry over, and a link goes on pointing to the new content.
    """
    with scratch_beside(path) as scratch:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        target = _through_links(path)
        _copy_permissions(target, scratch)
        _replace(target, scratch)


def _replace(target: Path, new: Path) -> None:
    """Put `new` in `target`'s place.

    Windows will not replace a file that is mapped, but will rename it. A later sweep then deletes it.
    """
    try:
        new.replace(target)
    except PermissionError:
        if sys.platform != "win32" or not os.access(target, os.W_OK):
            raise
        with in_use_on_windows(target):
            aside = target.rename(_scratch_name(target))
        try:
            new.replace(target)
        except BaseException:
            aside.rename(target)
            raise
        with suppress(OSError):
            os.utime(aside, (0, 0))


def _scratch_name(target: Path) -> Path:
    return target.with_name(_SCRATCH.format(secrets.token_hex(8)))


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yield a new empty file on `path`'s file system, removed afterwards.

    A failure to write it names `path`.
    """
    target = _through_links(path)
    _check_replaceable(target)
    _sweep(target.parent)
    scratch = _scratch_name(target)
    try:
        # What replaces a private file is private from its first byte.
        scratch.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        yield scratch
    except OSError as error:
        if error.errno and error.filename in (None, str(scratch)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):  # it was renamed, or could not be made
            scratch.unlink()


def _through_links(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _check_replaceable(target: Path) -> None:
    if not target.parent.is_dir():
        raise missing(target.parent, "folder")
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "Is a folder", str(target))
    if target.exists() and not target.is_file():  # renaming over /dev/null would destroy it
        raise OSError(errno.EINVAL, "Not a regular file", str(target))


def _copy_permissions(old: Path, new: Path) -> None:
    if not old.exists():
        return
    status = old.stat()
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root may give a file away
            os.chown(new, status.st_uid, status.st_gid)
    new.chmod(stat.S_IMODE(status.st_mode))


@functools.lru_cache(maxsize=256)  # once for each folder, which may hold many files
def _sweep(folder: Path) -> None:
    """Remove the scratch files of processes that were killed."""
    for scratch in folder.glob(_SCRATCH.format("[0-9a-f]" * 16)):
        with suppress(OSError):
            if time.time() - scratch.stat().st_mtime > _ABANDONED:
                scratch.unlink()
