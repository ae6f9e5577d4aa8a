"""Which of our files a `cache_dir` has, how large they are, and which was used longest ago."""

from __future__ import annotations

import heapq
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The key of the model and its settings, then hashes of the tokens. A file being written has a third part.
_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.llamapy-cache(\.[0-9a-f]{16})?")
_NAMES_PER_REFRESH = 64


def is_ours(status: os.stat_result) -> bool:
    """Tell whether this user made a file. Its state goes to the engine's parser, so no other is trusted."""
    return stat.S_ISREG(status.st_mode) and (not hasattr(os, "getuid") or status.st_uid == os.getuid())


class FolderListing:
    """Follows a folder without listing it for each use. One thread at a time may use it.

    The folder's own time shows whether another process has changed it. That time is coarse, and can hide a
    change that comes just after one of ours. So the folder is also listed again once its uses have paid for
    that, which for a small one is always.
    """

    def __init__(self, path: Path, on_new: Callable[[str], None], on_gone: Callable[[str], None]) -> None:
        self.n_bytes = 0
        self._path, self._on_new, self._on_gone = path, on_new, on_gone
        self._files: dict[str, tuple[int, int]] = {}  # when each was last seen to be used, and its size
        self._by_age: list[tuple[int, str]] = []  # a heap, which may have files that are gone
        self._stamp: tuple[int, int] | None = None
        self._n_paid_for = 0

    def refresh(self) -> None:
        self._n_paid_for += _NAMES_PER_REFRESH
        stamp = self._read_stamp()
        if stamp == self._stamp and self._n_paid_for < len(self._files):
            return
        self._stamp, self._n_paid_for = stamp, 0
        names: set[str] = set()
        with suppress(OSError):
            names = set(os.listdir(self._path))  # noqa: PTH208 - a Path for each name takes ten times as long
        for name in self._files.keys() - names:
            self._forget(name)
        for name in filter(_NAME.fullmatch, names - self._files.keys()):
            if self.look_at(name):
                self._on_new(name)
        if len(self._by_age) > 2 * len(self._files):
            self._by_age = sorted((used, name) for name, (used, _) in self._files.items())

    def look_at(self, name: str) -> bool:
        """Note a file's age and size, and return whether it is there and is ours."""
        try:
            status = (self._path / name).lstat()
        except OSError:
            status = None
        if status is None or not is_ours(status):
            self._forget(name)
            return False
        self.n_bytes += status.st_size - self._files.get(name, (0, 0))[1]
        self._files[name] = status.st_mtime_ns, status.st_size
        heapq.heappush(self._by_age, (status.st_mtime_ns, name))
        return True

    @contextmanager
    def own_change(self) -> Iterator[None]:
        """Let the block make or rename a file, without that being taken for another process's work."""
        was_current = self._read_stamp() == self._stamp
        yield
        if was_current:
            self._stamp = self._read_stamp()

    def delete(self, name: str) -> None:
        # Windows refuses while another process reads the file. The next listing then finds it again.
        with self.own_change(), suppress(FileNotFoundError, PermissionError):
            (self._path / name).unlink()
        self._forget(name)

    def shrink_to(self, n_bytes: int) -> None:
        """Delete the files that were used longest ago, also those that a killed process left unfinished."""
        while self.n_bytes > n_bytes and self._by_age:
            used, name = heapq.heappop(self._by_age)
            is_latest_entry = name in self._files and self._files[name][0] == used
            if is_latest_entry and self.look_at(name) and self._files[name][0] == used:
                self.delete(name)

    def _forget(self, name: str) -> None:
        if name in self._files:
            self.n_bytes -= self._files.pop(name)[1]
            self._on_gone(name)

    def _read_stamp(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns
