"""The host memory that some contexts' evicted conversations may take together."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable

from ..._util import host
from .conversation import Conversation

_MAX_SHARED = 2**33  # bytes


class HostBudget:
    """Drops the oldest conversations of any of its shares, once they take more than `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.lock = threading.RLock()
        self.shares: weakref.WeakSet[BudgetShare] = weakref.WeakSet()

    def enforce(self) -> None:
        with self.lock:
            shares, room, kept = list(self.shares), self.limit, set()
            held = (each for share in shares for each in share.conversations)
            for each in sorted(held, key=lambda conversation: -conversation.serial):
                if each.size <= room:
                    kept.add(each)
                    room -= each.size
            for share in shares:
                share.keep(kept.__contains__)


@functools.cache
def shared_budget() -> HostBudget:
    """Return the default budget, which the whole process shares."""
    return HostBudget(min(host.available_memory() // 4, _MAX_SHARED))


class BudgetShare:
    """One context's conversations. Other contexts' threads may drop some, so the list is only replaced."""

    MAX_CONVERSATIONS = 256

    def __init__(self, budget: HostBudget) -> None:
        self.conversations: list[Conversation] = []
        self.budget = budget
        with budget.lock:
            budget.shares.add(self)

    def keep(self, is_wanted: Callable[[Conversation], object]) -> None:
        with self.budget.lock:
            self.conversations = list(filter(is_wanted, self.conversations))

    def add(self, conversation: Conversation) -> None:
        with self.budget.lock:
            self.conversations = [*self.conversations, conversation][-self.MAX_CONVERSATIONS :]
            self.budget.enforce()
