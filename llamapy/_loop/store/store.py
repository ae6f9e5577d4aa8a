"""Keeps a context's evicted conversations in RAM and on disk, and knows which it holds."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..._safe import process
from ..._util.errors import Error
from ..requests import LoopRequest
from ..step import Limits, LookUpStep
from .budget import BudgetShare, HostBudget
from .conversation import Conversation, pack, resume_point
from .disk_folder import DiskFolder

_MAX_BACKLOG = 2**30  # bytes that wait for a slow disk, past which the scheduler holds further evictions back

Answers = deque[tuple[LoopRequest, Conversation | None]]

_logger = logging.getLogger("llamapy")


def _run_on_a_thread(work: Callable[[], None]) -> None:
    """Run work beside the caller, or right here if no thread can be had, as at exit."""
    if not process.exiting:
        with suppress(Error):
            process.start_thread("disk", work)
            return
    work()


class ConversationStore:
    """Owns the conversations that a cache has given up, or the caches of all replicas. Any thread may use it.

    A conversation that waits for the disk is never dropped, and can be restored meanwhile. Only
    `write_missing` and `wait_until_written` wait for the disk.
    """

    def __init__(
        self,
        limits: Limits,
        budget: HostBudget | None = None,
        folder: DiskFolder | None = None,
        run_aside: Callable[[Callable[[], None]], None] = _run_on_a_thread,
    ) -> None:
        self.watchers: list[Callable[[], None]] = []  # called after a lookup, and when the disk catches up
        self.has_disk = folder is not None
        self._limits, self._folder, self._run_aside = limits, folder, run_aside
        self._ram = BudgetShare(budget or HostBudget(0))
        self._backlog: dict[Conversation, int] = {}  # with their sizes, oldest first
        self._backlog_bytes = 0
        self._queuing, self._writing = threading.Lock(), threading.Lock()
        self._has_writer = self._has_warned = False

    @property
    def ram_limit(self) -> int:
        return self._ram.budget.limit

    @property
    def ram_bytes(self) -> int:
        return sum(each.size for each in self._ram.conversations)

    @property
    def disk_limit(self) -> int:
        return self._folder.limit if self._folder else 0

    @property
    def is_behind(self) -> bool:
        return self._backlog_bytes > _MAX_BACKLOG

    def in_memory(self, adapters: str) -> list[Conversation]:
        """List the conversations that can be restored at once."""
        return [each for each in [*self._ram.conversations, *self._unwritten()] if each.adapters == adapters]

    def is_in_ram(self, adapters: str, tokens: list[int]) -> bool:
        return any(self._serves(each, adapters, tokens) for each in self._ram.conversations)

    def is_on_disk(self, adapters: str, tokens: list[int]) -> bool:
        """Tell whether a prompt could go on from these tokens by a file, or by one about to be written."""
        if any(self._serves(each, adapters, tokens) for each in self._unwritten()):
            return True
        return self._folder is not None and self._folder.holds(adapters, pack(tokens))

    def add(self, conversation: Conversation, in_ram_too: bool) -> None:
        """Take a conversation whose snapshots have been filled, in place of those that it serves for."""
        if in_ram_too and conversation.size <= self.ram_limit:
            self._ram.keep(lambda each: not self._serves(conversation, each.adapters, each.tokens))
            self._ram.add(conversation)
        if self._folder:
            self._write_later(conversation)

    def take_out(self, conversation: Conversation) -> None:
        """Free the RAM of a conversation that goes on in the cache. Any file of it stays."""
        self._ram.keep(lambda each: each is not conversation)

    def free_ram(self) -> None:
        self._ram.keep(lambda _: False)

    def look_up(self, step: LookUpStep, adapters: str, answers: Answers) -> None:
        """Start to read the best file for a request. The answer will be added to `answers`."""

        def find() -> None:
            found = None
            try:
                with suppress(MemoryError):
                    found = self._folder.find(adapters, step.tokens, step.least) if self._folder else None
            finally:
                answers.append((step.request, found))
                self._tell_watchers()

        self._run_aside(find)

    def write_missing(self) -> None:
        """Look at the folder again, and queue the conversations in RAM whose files have been deleted.

        They go only into free room, or else they would push out files that are younger.
        """
        if not self._folder:
            return
        room = self._folder.free_bytes()
        for each in reversed(self._ram.conversations):
            is_missing = each not in self._backlog and not self._folder.holds(each.adapters, each.packed)
            if is_missing and each.size <= room:
                room -= each.size
                self._write_later(each)

    def wait_until_written(self) -> None:
        """Write the conversations that are waiting now, or wait while another thread does."""
        for conversation in self._unwritten():
            with self._writing:
                if conversation in self._backlog:
                    self._write(conversation)

    def _serves(self, stored: Conversation, adapters: str, tokens: list[int]) -> bool:
        count = len(tokens)
        return (
            stored.adapters == adapters
            and stored.tokens[count - 1 : count] == tokens[-1:]  # which rules most out at once
            and stored.tokens[:count] == tokens
            and resume_point(stored, count, self._limits).length == count
        )

    def _unwritten(self) -> list[Conversation]:
        with self._queuing:
            return list(self._backlog)

    def _write_later(self, conversation: Conversation) -> None:
        with self._queuing:
            if conversation not in self._backlog:
                self._backlog[conversation] = conversation.size
                self._backlog_bytes += conversation.size
            had_writer, self._has_writer = self._has_writer, True
        if not had_writer:
            self._run_aside(self._write_backlog)

    def _write_backlog(self) -> None:
        while True:
            self.wait_until_written()
            with self._queuing:
                if not self._backlog:
                    self._has_writer = False
                    return

    def _write(self, conversation: Conversation) -> None:
        """Write one file. A full disk fails no request: the conversation is evaluated again when needed."""
        assert self._folder
        try:
            self._folder.store(conversation)
        except (OSError, MemoryError) as error:
            if not self._has_warned:
                reason = error.strerror if isinstance(error, OSError) else "out of memory"
                _logger.warning("cannot keep conversations in %s: %s", self._folder.path, reason)
            self._has_warned = True
        with self._queuing:
            was_behind = self.is_behind
            self._backlog_bytes -= self._backlog.pop(conversation)
        if was_behind:
            self._tell_watchers()

    def _tell_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()
