"""Makes threads take turns on the devices whose backends share state between contexts.

Each thread that wants a turn adds a ticket to one queue, and waits for the earlier tickets that need any of
the same things. So turns are first come, first served, and a model over several devices gets them all at
once. The queue has no mutex, since each change to it is one operation on a list, and so a finalizer can use
it too. docs/contributing.md says what each backend shares.
"""

from __future__ import annotations

import _thread
import itertools
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..._util.errors import Error
from . import waiting

_TIME_SLICE = 0.1  # seconds for which a load keeps others waiting


class _Ticket:
    """A place in the queue, from asking for a turn until that turn ends."""

    def __init__(self, shared: frozenset[str], is_cleanup: bool = False) -> None:
        self.shared, self.is_cleanup = shared, is_cleanup
        self.began = 0.0
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        _queue.append(self)

    def ahead(self) -> list[_Ticket]:
        earlier = itertools.takewhile(lambda ticket: ticket is not self, _queue.copy())
        return [ticket for ticket in earlier if ticket.shared & self.shared]

    def wait_for_turn(self) -> None:
        for ticket in self.ahead():
            ticket.wait_for_end()
        self.began = time.monotonic()

    def wait_for_end(self) -> None:
        waiting.until_free(self._unfinished)

    def end(self) -> None:
        _queue.remove(self)
        self._unfinished.release()


class _ThisThread(threading.local):
    ticket: _Ticket | None = None
    depth = 0  # of nested `with turn` blocks
    in_hook = False
    is_computing = False  # a GPU may be at work on this thread's graph


_queue: list[_Ticket] = []
_this = _ThisThread()


@dataclass(frozen=True)
class Turn:
    """The right to use some devices.

    `with turn:` waits until no other thread is using anything in `shared`. A thread may nest its own.

    The CPU's turn shares nothing, and never waits. Raises `Error` inside a hook that has a turn itself.
    """

    shared: frozenset[str] = frozenset()
    shared_in_setup: frozenset[str] = frozenset()  # what loading, opening and freeing need as well

    def __bool__(self) -> bool:
        return bool(self.shared)

    @property
    def for_setup(self) -> Turn:
        """The wider turn in which things are loaded, opened and freed."""
        return Turn(self.shared | self.shared_in_setup)

    def __enter__(self) -> None:
        if not self.shared:
            return
        refuse_in_hook()
        if _this.ticket is None:
            ticket = _Ticket(self.shared)
            try:
                ticket.wait_for_turn()
            except BaseException:  # Ctrl-C
                ticket.end()
                raise
            _this.ticket = ticket
        assert self.shared <= _this.ticket.shared, "a wider turn inside a narrower one could deadlock"
        _this.depth += 1

    def __exit__(self, *_exception: object) -> None:
        if not self.shared:
            return
        _this.depth -= 1
        if not _this.depth and (ticket := _this.ticket):
            _this.ticket = None
            ticket.end()

    def let_others_go(self) -> None:
        """Go to the back of the queue now and then during a long turn, so that streams keep running."""
        old = _this.ticket
        if old and time.monotonic() - old.began > _TIME_SLICE:
            _this.ticket = new = _Ticket(old.shared)
            old.end()
            new.wait_for_turn()

    def clean_up(self, free: Callable[[], None]) -> None:
        """Call `free` in a turn: at once if the devices are idle, and otherwise on a thread that waits.

        A finalizer must never wait, since it may have interrupted code whose locks the turn's holder needs.
        """
        own, needed = _this.ticket, self.for_setup.shared
        if not needed or (own and needed <= own.shared and not (_this.in_hook or _this.is_computing)):
            free()
            return
        ticket = _Ticket(needed, is_cleanup=True)
        if own or ticket.ahead():
            try:
                _thread.start_new_thread(_clean_up, (ticket, free))  # `threading` takes locks of its own
            except RuntimeError:  # the interpreter is exiting, and the system will take the memory back
                ticket.end()
        else:
            _clean_up(ticket, free)

    def wait_for_cleanups(self) -> None:
        """Return once all that has been dropped on these devices is freed. Not for finalizers."""
        while _this.ticket is None and (
            pending := [
                ticket for ticket in _queue.copy() if ticket.is_cleanup and ticket.shared & self.shared
            ]
        ):
            pending[-1].wait_for_end()


def _clean_up(ticket: _Ticket, free: Callable[[], None]) -> None:
    try:
        ticket.wait_for_turn()
        _this.ticket, _this.depth = ticket, 1
        free()
    finally:
        _this.ticket, _this.depth = None, 0
        ticket.end()


class _Computing:
    """Put `with computing:` around a launch and its wait, so that finalizers free nothing meanwhile."""

    def __enter__(self) -> None:
        _this.is_computing = True

    def __exit__(self, *_exception: object) -> None:
        _this.is_computing = False


computing = _Computing()


def together(turns: Collection[Turn]) -> Turn:
    shared = frozenset[str]().union(*(turn.shared for turn in turns))
    return Turn(shared, frozenset[str]().union(*(turn.shared_in_setup for turn in turns)))


def wait_until_idle(seconds: float) -> None:
    """Wait at exit for the turns under way to end, and the cleanups behind them."""
    deadline = time.monotonic() + seconds
    while (tickets := _queue.copy()) and (left := deadline - time.monotonic()) > 0:
        if tickets[-1]._unfinished.acquire(timeout=left):
            tickets[-1]._unfinished.release()


@contextmanager
def calling_hook() -> Iterator[None]:
    """Mark this thread as inside a hook.

    A hook runs in the middle of a graph, so its thread cannot give up the turn that it has.
    """
    _this.in_hook = _this.ticket is not None
    try:
        yield
    finally:
        _this.in_hook = False


def is_in_hook() -> bool:
    return _this.in_hook


def refuse_in_hook() -> None:
    """Raise `Error` before a wait that could depend on this thread's own turn."""
    if _this.in_hook:
        raise Error(
            "a hook of a model on a GPU cannot load a model or use a GPU, which is waiting for the hook"
        )


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queue.clear)
