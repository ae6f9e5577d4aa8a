"""Waiting for another thread in a way that Ctrl-C can always end."""

from __future__ import annotations

import queue
import threading
from contextlib import suppress
from typing import TypeVar

_T = TypeVar("_T")

# Only the main thread runs signal handlers, and while it is blocked it misses Ctrl-C on Windows and under
# IDLE. So it wakes this often, in seconds. No wait depends on that to end.
_SIGNAL_INTERVAL = 0.1


def take(items: queue.SimpleQueue[_T]) -> _T:
    """Return the next item, as soon as there is one."""
    timeout = _SIGNAL_INTERVAL if threading.current_thread() is threading.main_thread() else None
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=timeout)
