"""Writes jobs to a model's process, so that huge ones neither delay the rest nor pile up there."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from typing import Any, BinaryIO

from ._child import packed, write_packed

_RANK = 2**20  # bytes. Messages under this are ordinary, and keep their order.


class Sender:
    """Writes from a thread, the smallest message first.

    A job counts against the server's limit on bodies only while its client waits. So once a huge job has been
    cancelled, no other huge one is sent until the process has let go of it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._unsent: dict[int, bytes] = {}
        self._huge: set[int] = set()  # the jobs of that size which the process has
        self._abandoned: set[int] = set()  # those of them that were cancelled
        self._is_closed = False

    def open(self) -> BinaryIO:
        """Start writing to a new pipe, and return its other end."""
        theirs, ours = os.pipe()
        threading.Thread(target=self._write, args=[ours], daemon=True).start()
        return os.fdopen(theirs, "rb")

    def send(self, number: int, message: Any) -> None:
        """Queue a message. None cancels a job, and one that has not been sent yet is just dropped."""
        data = packed(number, message)
        with self._changed:
            if self._unsent.pop(number, None) is None:
                self._unsent[number] = data
                self._abandoned |= self._huge & {number}
                self._changed.notify()

    def note_ended(self, number: int) -> None:
        with self._changed:
            if number in self._huge:
                self._huge.remove(number)
                self._abandoned.discard(number)
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._unsent.clear()
            self._changed.notify()

    def _next(self) -> bytes:
        with self._changed:
            while not self._is_closed:
                ranks = {number: len(data) // _RANK for number, data in self._unsent.items()}
                number = min(ranks, key=ranks.__getitem__, default=None)
                if number is not None and not (ranks[number] and self._abandoned):
                    self._huge |= {number} if ranks[number] else set()
                    return self._unsent.pop(number)
                self._changed.wait()
            raise BrokenPipeError

    def _write(self, descriptor: int) -> None:
        with suppress(OSError), os.fdopen(descriptor, "wb") as pipe:
            while True:
                write_packed(pipe, self._next())
