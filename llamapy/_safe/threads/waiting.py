"""Waiting for another thread in a way that Ctrl-C can always end."""

from __future__ import annotations

import queue
import sys
import threading
import time
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")

# Only the main thread runs signal handlers, and while it is blocked it misses Ctrl-C on Windows and under
# IDLE. So it wakes this often, in seconds. No wait depends on that to end.
_SIGNAL_INTERVAL = 0.1


def _is_main() -> bool:
    return threading.current_thread() is threading.main_thread()


def until_free(lock: threading.Lock) -> None:
    """Return once a lock is free, and leave it so."""
    if sys.platform == "win32" and _is_main():
        # `with` alone is sure to release a lock when Ctrl-C comes, and it takes no time limit.
        while lock.locked():
            time.sleep(_SIGNAL_INTERVAL / 100)
    with lock:
        pass


def take(items: queue.SimpleQueue[_T]) -> _T:
    """Return the next item, as soon as there is one."""
    timeout = _SIGNAL_INTERVAL if _is_main() else None
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=timeout)
