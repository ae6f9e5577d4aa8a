"""The changes that the cache's manager asks of the engine, as plain data.

Lengths count cells. The engine goes by positions, which after an image under M-RoPE are less by
`mrope_offset`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(eq=False)
class Snapshot:
    """A sequence's state after `length` tokens, in host memory. It has none until a `Save` has succeeded."""

    length: int
    state: bytearray | memoryview | None = None
    last_used: int = 0
    mrope_offset: int = 0
    mtp_state: bytearray | memoryview | None = None  # that of the MTP layers' own cache

    @property
    def size(self) -> int:
        return len(self.state or b"") + len(self.mtp_state or b"")


class Trim(NamedTuple):
    """Keep a sequence's first `length` tokens."""

    seq: int
    length: int
    mrope_offset: int = 0


class Copy(NamedTuple):
    """Let the empty sequence `seq` share all of `source`'s cells."""

    seq: int
    source: int


class Save(NamedTuple):
    """Fill a snapshot, unless that takes over `limit` bytes.

    A checkpoint holds only what the cache forgets as it goes on: recurrent state, and sliding windows.
    """

    seq: int
    snapshot: Snapshot
    is_checkpoint: bool
    limit: int


class Restore(NamedTuple):
    """Fill the empty sequence `seq` from a whole snapshot."""

    seq: int
    snapshot: Snapshot


class Rewind(NamedTuple):
    """Take a sequence back to one of its checkpoints."""

    seq: int
    checkpoint: Snapshot


class Scrub(NamedTuple):
    """Set the memory that no sequence uses to zero."""


Edit = Trim | Copy | Save | Restore | Rewind | Scrub
