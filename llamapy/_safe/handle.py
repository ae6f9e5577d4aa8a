"""The base of every owner of native memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, SupportsIndex, TypeVar

from typing_extensions import Self

from .._util.errors import Error
from . import process
from .threads.turns import Turn

if TYPE_CHECKING:
    from ctypes import Structure

    from .._util.library import Pointer

_T = TypeVar("_T", bound="Structure")
_P = TypeVar("_P", bound="Pointer[Any]")

_allocations: dict[object, tuple[object, ...]] = {}


class Unique:
    """Refuses to be copied or pickled, since the copy would be a second owner."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} holds native resources, and cannot be copied or pickled")


class Handle(Unique, Generic[_T]):
    """A reference to native memory, which is freed when its ctypes pointer object is collected.

    `close` only drops this handle's reference to that object. A running call holds it as an argument,
    and a child holds its parent's, so no order of closing can free memory in use, and none needs a lock.
    Pass `self.pointer` straight to the call: in a local variable, a traceback could delay the free.

    That the free is prompt relies on CPython, which collects an object as its last reference goes. In a
    garbage cycle the memory is freed before any finalizer runs, so to those the handle counts as closed.
    """

    what: ClassVar[str]
    turn = Turn()
    _pointer: Pointer[_T] | None = None

    def __init__(
        self,
        pointer: Pointer[_T],
        free: Callable[[Pointer[_T]], None],
        keep: Iterable[object] = (),
        turn: Turn = turn,
    ) -> None:
        """Own `pointer`. Whatever is in `keep` outlives it, and it is freed during `turn`."""
        address, owner, key = type(pointer).from_buffer_copy(pointer), process.pid, object()

        def release() -> None:
            try:
                free(address)
            finally:
                del _allocations[key]

        def on_collected(_reference: object) -> None:
            if process.pid == owner:  # a forked child must not free its parent's GPU memory
                turn.clean_up(release)

        # Held from a global, parents cannot join a child's garbage cycle and be finalized before it.
        self._unfreed = weakref.ref(pointer, on_collected)
        _allocations[key] = (self._unfreed, *keep)
        self._pointer = pointer
        self.turn = turn
        process.close_at_exit(self)

    @property
    def pointer(self) -> Pointer[_T]:
        """The native pointer. Raises `ClosedError`."""
        pointer = self._pointer
        if pointer is None or self._unfreed() is None:
            process.raise_closed(self.what)
        return pointer

    @property
    def closed(self) -> bool:
        return self._pointer is None or self._unfreed() is None

    def check_open(self) -> None:
        if self.closed:
            process.raise_closed(self.what)

    def share(self) -> Self:
        """Make another reference to the same memory, closed separately."""
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__.copy()
        other.check_open()
        process.close_at_exit(other)
        return other

    def close(self) -> None:
        self._pointer = None


def close_all(handles: Collection[Handle[Any]]) -> None:
    """Close the handles, and wait until whatever that frees is free."""
    for handle in handles:
        handle.close()
    for handle in handles:
        handle.turn.wait_for_cleanups()


def required(pointer: Pointer[_T]) -> Pointer[_T]:
    """Raise on NULL, for `log.explained` to add the engine's reason."""
    if not pointer:
        raise Error
    return pointer


def borrow(part: _P, owner: object) -> _P:
    """Return a pointer into another object's memory, which keeps that object's own pointer alive."""
    pointer = type(part).from_buffer_copy(part)
    vars(pointer)["owner"] = owner
    return pointer


def live_allocations() -> int:
    """Count how many native objects have not been freed."""
    return len(_allocations)
