"""The engine's life in this process: starting it, surviving `fork()`, and stopping at exit."""

from __future__ import annotations

import atexit
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn, Protocol

from .. import native
from .._util.errors import ClosedError, Error
from .._util.library import Library, load, loaded
from .threads import turns

EXIT_GRACE = 10  # seconds
_FALLBACK = (
    "llamapy could not fetch llama.cpp when it was installed, and runs on conda-forge's build, which is much "
    "slower. Reinstall it where GitHub can be reached, or with LLAMAPY_ENGINE=conda-forge to keep this one."
)

pid = os.getpid()
exiting = False

# The engine's loader, its registry and its backends' set-up are not known to be thread-safe. Reading weights
# can take minutes, and so has a lock of its own. The order is `load_lock`, a turn, and then `setup_lock`.
load_lock = threading.RLock()
setup_lock = threading.RLock()

_started = False
_computing_pid: int | None = None


class Closable(Protocol):
    def close(self) -> None: ...


_open: dict[weakref.ref[Closable], None] = {}  # not a WeakSet, which cannot be listed while threads add to it


def start() -> Library:
    """Load the engine and its backends, once. Raises `LoadError`."""
    global _started
    library = load()
    if _started:
        return library
    with setup_lock:
        if not _started:
            for folder in (library.prefix / "bin", library.path.parent, library.path.parent / "ggml"):
                # Only for engines whose backends are separate: a linked one would be registered twice.
                if not native.ggml_backend_reg_count() and folder.is_dir():
                    native.ggml_backend_load_all_from_path(os.fsencode(folder))
            native.llama_backend_init()
            _started = True
            if library.is_unasked_fallback:  # pip hides what the build said about it
                warnings.warn(_FALLBACK, RuntimeWarning, stacklevel=2)
    return library


@contextmanager
def loading(turn: turns.Turn) -> Iterator[None]:
    """Take the locks for reading weights, which one thread does at a time."""
    turns.refuse_in_hook()
    with load_lock, turn.for_setup:
        yield


@contextmanager
def setting_up(turn: turns.Turn) -> Iterator[None]:
    """Take the locks for brief work, such as making a context. It does not wait for a load to end."""
    with turn.for_setup, setup_lock:
        yield


def can_compute() -> bool:
    return _computing_pid in (None, pid)


def claim_compute() -> None:
    """Refuse to compute in the child of a process that has: its thread pools and GPU state are gone."""
    global _computing_pid
    if not can_compute():
        raise Error(
            "llama.cpp cannot run in a forked child once the parent has used it. "
            'Start workers with multiprocessing.get_context("spawn").'
        )
    _computing_pid = pid


def raise_closed(what: str) -> NoReturn:
    if exiting and threading.current_thread() is not threading.main_thread():
        raise SystemExit  # ends a daemon thread without a traceback
    raise ClosedError(f"the {what} is closed")


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread:
    if exiting:
        raise_closed("engine")
    thread = threading.Thread(target=target, name=f"llamapy-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise Error(f"cannot start a thread: {error}") from None
    return thread


def close_at_exit(item: Closable) -> None:
    """Have an item closed when the process ends.

    Items are closed youngest first, but for those with `closes_first`, which still need their handles.
    """
    _open[weakref.ref(item, _open.pop)] = None


def open_items() -> Iterable[Closable]:
    return filter(None, (reference() for reference in reversed(_open.copy())))


@atexit.register  # at import, so that it runs after the handlers of the code that uses us
def _stop() -> None:
    """Let no thread be inside the engine, and no GPU buffer be alive, when C's own destructors run."""
    global exiting
    exiting = True
    library = loaded()
    if library is None or not can_compute():
        return
    for item in sorted(open_items(), key=lambda item: not getattr(item, "closes_first", False)):
        item.close()
    turns.wait_until_idle(EXIT_GRACE)
    library.wait_for_calls(EXIT_GRACE)


def _after_fork() -> None:
    global pid, load_lock, setup_lock
    pid = os.getpid()
    load_lock, setup_lock = threading.RLock(), threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
