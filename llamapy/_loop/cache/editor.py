"""Makes a manager's edits to a context's real cache. Nothing else changes what a cache holds but a batch."""

from __future__ import annotations

from contextlib import suppress

from ..._safe.context import ContextHandle
from ..._util.errors import DeviceError
from ..step import EditResult
from .edits import Copy, Edit, Restore, Rewind, Save, Scrub, Snapshot, Trim


def apply_edits(context: ContextHandle, edits: list[Edit]) -> EditResult:
    """Make the edits in order. A sequence is emptied instead if the engine refuses, or memory runs out."""
    emptied: set[int] = set()
    for edit in edits:
        match edit:
            case Scrub():
                if not context.scrub():
                    emptied.update(range(context.n_seq_max))
            case Trim(seq, 0):
                context.clear([seq])
                emptied.discard(seq)
            case Save(seq, snapshot, is_checkpoint, limit):
                with suppress(DeviceError):
                    snapshot.state = (
                        None if seq in emptied else context.export_state(seq, is_checkpoint, limit)
                    )
            case _:
                if not _try(context, edit, emptied):
                    context.clear([edit.seq])
                    emptied.add(edit.seq)
    return EditResult(emptied, window_starts(context))


def _try(context: ContextHandle, edit: Trim | Copy | Restore | Rewind, emptied: set[int]) -> bool:
    with suppress(DeviceError):
        match edit:
            case Trim(seq, length, offset):
                return context.trim(seq, length - offset)
            case Copy(seq, source):
                return source not in emptied and context.copy(source, seq)
            case Restore(seq, Snapshot(length, state, mrope_offset=offset)) if state:
                return context.import_state(seq, state, length - offset)
            case Rewind(seq, Snapshot(length, state, mrope_offset=offset)) if state and seq not in emptied:
                return context.import_state(seq, state, length - offset, is_checkpoint=True)
    return False


def window_starts(context: ContextHandle) -> list[float]:
    """List the oldest position that each sequence's sliding window has, if there are windows."""
    return [context.window_start(seq) for seq in range(context.n_seq_max)] if context.window else []
