"""What callers ask of a context's loop itself. A command has no tokens, and takes no sequence."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._safe.adapter import AdapterHandle


@dataclass(frozen=True, eq=False)
class Flush:
    """Hands the cache's conversations to the disk. It waits for no request, and none waits for it."""


@dataclass(frozen=True, eq=False)
class Sleep:
    """Flushes, and frees the cache. It comes after all earlier requests, and before all later ones."""


@dataclass(frozen=True, eq=False)
class SetAdapters:
    """Evicts the conversations, and changes the adapters. It takes its turn as `Sleep` does."""

    scales: Mapping[AdapterHandle, float]
    name: str


Command = Flush | Sleep | SetAdapters
