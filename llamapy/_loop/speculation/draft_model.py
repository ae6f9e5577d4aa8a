"""A drafter that runs a smaller model."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from ..._loading.resizable import ResizableContext
from ..._safe.batch import BatchedContext, Segment
from ..._safe.sampler import NO_TOKEN
from ..._safe.spans import Spans
from ..._safe.tokenizer.vocab import VocabHandle
from ..._util.errors import DeviceError
from ..._util.prefixes import common_prefix
from ..cache.editor import apply_edits, window_starts
from ..cache.limits import limits_of
from ..cache.manager import KVCacheManager
from ..cache.slot import Slot
from ..decode_state import DecodeState
from ..requests import LoopRequest
from ..step import Limits
from .own_context import ContextDrafter

_CHECKPOINT_RAM = 2**30  # bytes. Recurrent state goes back over a wrong draft by a checkpoint.


class ModelDrafter(ContextDrafter):
    """Drafts with a smaller model. Its cache has a manager of its own, and grows as the target's does."""

    longest = 15

    def __init__(
        self, owner: ResizableContext, vocab: VocabHandle, target: BatchedContext, cost: float
    ) -> None:
        super().__init__(owner, vocab, target, cost)
        self._cache = KVCacheManager(_limits_of(owner))
        self._slots: dict[LoopRequest, Slot] = {}  # of the requests that are being drafted for

    def propose(self, rows: Sequence[DecodeState], lengths: Sequence[int]) -> list[list[int]]:
        if self._followed is not self._target.handle:
            self._follow_target()
        if self._owner.is_asleep:
            return [[] for _ in rows]
        self._context.set_threads(self._target.handle.n_threads)
        steps = max(lengths)
        wanted = {row: length for row, length in zip(rows, lengths, strict=True) if length}
        for request in self._slots.keys() - {row.request for row in wanted}:
            self._release(request)
        placed = self._place(list(wanted), steps)
        ready = [each for each in placed if self._catch_up(*each[1:])] if self._edit_cache() else []
        if not self._context.can_truncate:
            for _, slot, _ in ready:
                self._cache.checkpoint(slot)
            self._edit_cache()
        segments = [
            Segment(slot.seq, slot.length, tokens[-1:], 1, self._samplers[slot.seq])
            for _, slot, tokens in ready
        ]
        guesses = (self._owner.batch.run(segments, steps, abortable=False) if ready else None) or []
        drafts = {}
        for (row, slot, tokens), guessed in zip(ready, guesses, strict=True):
            self._cache.extend(slot, tokens[-1:] + guessed[:-1], Spans())
            drafts[row] = self._note(row, guessed[: wanted[row]])
        self._cache.move_windows(window_starts(self._context))
        if any(NO_TOKEN in guessed for guessed in guesses):  # a NaN, which would spoil every later draft
            self._cache.clear()
            self._cache.scrub()
        return [drafts.get(row, []) for row in rows]

    def _follow_target(self) -> None:
        """Wake and grow. If the memory is not there, the requests that do not fit go without drafts."""
        self._followed, old = self._target.handle, self._context
        with suppress(DeviceError):
            if self._owner.is_asleep:
                self._owner.wake()
            if self._context.n_ctx < self._target.handle.n_ctx:
                self._edit_cache()
                self._owner.grow(self._target.handle.n_ctx)
        if self._context is not old:
            self._cache.limits = _limits_of(self._owner)
            if not self._owner.is_intact:
                self._cache.clear()

    def _place(self, rows: list[DecodeState], steps: int) -> list[tuple[DecodeState, Slot, list[int]]]:
        """Give each row a slot that holds a prefix of its tokens. One that finds no room goes without."""
        cache, placed, n_needed = self._cache, [], 0
        for row in rows:
            tokens = self._known(_in_context(row))
            if row.request not in self._slots:
                self._slots[row.request] = cache.claim(cache.longest_prefix(tokens, len(tokens) - 1))
            slot = self._slots[row.request]
            cache.step_back(slot, min(common_prefix(cache.tokens(slot), tokens), len(tokens) - 1))
            n_more = len(tokens) - slot.length + steps
            if len(tokens) + steps <= self._context.max_length and cache.make_room(n_needed + n_more):
                n_needed += n_more
                placed.append((row, slot, tokens))
            else:
                self._release(row.request)
        return placed

    def _edit_cache(self) -> bool:
        """Make the manager's edits, and return whether the engine could make them all."""
        edits = self._cache.take_edits()
        result = apply_edits(self._context, edits)
        self._cache.update(edits, result)
        return not result.emptied

    def _catch_up(self, slot: Slot, tokens: list[int]) -> bool:
        """Evaluate a batch of what comes before the last token, and return whether that was all."""
        missing = tokens[slot.length : min(len(tokens) - 1, slot.length + self._context.n_ubatch)]
        if missing:
            self._owner.batch.run([Segment(slot.seq, slot.length, missing)], abortable=False)
            self._cache.extend(slot, missing, Spans())
        return slot.length == len(tokens) - 1

    def _release(self, request: LoopRequest) -> None:
        if slot := self._slots.pop(request, None):
            self._cache.release(slot, slot.length, None)

    def _known(self, tokens: list[int]) -> list[int]:
        """Replace any tokens that only the target's vocabulary has, since it is padded further."""
        if self._context.n_vocab >= self._target.handle.n_vocab:
            return tokens
        return [token if token < self._context.n_vocab else 0 for token in tokens]

    def finish(self, request: LoopRequest) -> None:
        super().finish(request)
        self._release(request)

    def sleep(self, n_cells: int) -> None:
        if not self._owner.is_asleep:
            self._edit_cache()
            self._owner.sleep(self._cache.n_cells_held)


def _limits_of(owner: ResizableContext) -> Limits:
    return limits_of(owner, checkpoint_ram=0 if owner.handle.can_truncate else _CHECKPOINT_RAM)


def _in_context(row: DecodeState) -> list[int]:
    """Return the request's text tokens that the target holds, which after a context shift are not all."""
    tokens, length = row.sampler.tokens, row.entry.start + len(row.entry.tokens)
    if length >= len(tokens):
        return tokens
    n_keep = min(row.request.n_keep or 0, length - 1)
    return tokens[:n_keep] + tokens[n_keep - length :]
