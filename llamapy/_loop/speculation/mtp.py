"""A drafter that runs a model's own layers for multi-token prediction (MTP).

At each position they read the token there and the target's hidden state for the token before, and predict
the next token. For further tokens they read their own hidden state in place of the target's.

Their cache mirrors the target's, sequence for sequence, so it takes the edits that the target's manager
decides. It may lack a sequence's start, as after an image or a restart. That only makes the guesses worse.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from ..._loading.drafts import MAX_MTP_DRAFT
from ..._loading.resizable import ResizableContext
from ..._safe.batch import BatchedContext, Segment
from ..._safe.sampler import NO_TOKEN
from ..._safe.tokenizer.vocab import VocabHandle
from ..._util.errors import ClosedError, DeviceError, Error
from ..cache.edits import Copy, Edit, Restore, Rewind, Save, Scrub, Trim
from ..decode_state import DecodeState
from .own_context import ContextDrafter

Hidden = NDArray[np.float32]


class MTPDrafter(ContextDrafter):
    longest = MAX_MTP_DRAFT
    prior = 0.85

    def __init__(
        self, owner: ResizableContext, vocab: VocabHandle, target: BatchedContext, cost: float
    ) -> None:
        super().__init__(owner, vocab, target, cost)
        self._last: dict[int, tuple[int, Hidden]] = {}  # by sequence: its length, and its last token's state
        self._has_missed_edits = False

    def follow(self, edits: Sequence[Edit], emptied: Collection[int]) -> None:
        if self._followed is not self._target.handle:
            self._follow_target()
        if self._owner.is_asleep:
            return
        with self._forgiving():
            for edit in edits:
                self._mirror(edit)
            self._context.clear(emptied)

    def _follow_target(self) -> None:
        """Wake and grow. If the memory is not there, sleep until the target moves again."""
        self._followed, size = self._target.handle, self._target.handle.n_ctx
        with suppress(DeviceError):
            if self._owner.is_asleep:
                self._owner.wake()
            if self._context.n_ctx < size:
                self._owner.grow(size)
        if self._context.n_ctx < size and not self._owner.is_asleep:
            self._owner.free()
        if self._owner.is_asleep:
            self._has_missed_edits = True
        elif self._has_missed_edits or not self._owner.is_intact:
            self._start_afresh()

    def renumber(self, order: Sequence[int]) -> None:
        self.follow((), ())
        self._last = {new: self._last[old] for new, old in enumerate(order) if old in self._last}
        if self._owner.is_asleep:
            return
        with self._forgiving():
            states = self._context.export_each()
            self._context.clear(states)
            self._context.import_all(states, order)

    def give_way(self) -> None:
        super().give_way()
        self._has_missed_edits = True

    def sleep(self, n_cells: int) -> None:
        if not self._owner.is_asleep:
            self._owner.sleep(n_cells)

    def _mirror(self, edit: Edit) -> None:
        context = self._context
        match edit:
            case Scrub():
                self._start_afresh()
            case Trim(seq, length, offset):
                self._trim(seq, length - offset)
            case Rewind(seq, checkpoint):
                self._trim(seq, checkpoint.length - checkpoint.mrope_offset)
            case Copy(seq, source):
                self._trim(seq, 0)
                if context.length(source) and context.copy(source, seq) and source in self._last:
                    self._last[seq] = self._last[source]
            case Save(seq, snapshot, is_checkpoint) if snapshot.state and not is_checkpoint:
                with suppress(DeviceError):
                    snapshot.mtp_state = context.export_state(seq)
            case Restore(seq, snapshot):
                self._trim(seq, 0)
                if snapshot.mtp_state:
                    context.import_state(seq, snapshot.mtp_state, snapshot.length - snapshot.mrope_offset)

    def _trim(self, seq: int, length: int) -> None:
        self._context.trim(seq, length)
        if seq in self._last and self._last[seq][0] > length:
            del self._last[seq]

    def _state_before(self, seq: int, position: int) -> Hidden | None:
        length, state = self._last.get(seq, (-1, None))
        return state if length == position else None

    def observe(self, launched: Sequence[Segment], kept: Sequence[Sequence[int]]) -> None:
        if self._owner.is_asleep:
            return
        rows, start = self._target.batch.hidden(), 0
        of_burst = rows[sum(len(segment.tokens) for segment in launched) :]
        with self._forgiving():
            segments, inputs = [], []
            for index, (segment, tokens) in enumerate(zip(launched, kept, strict=True)):
                first, start = rows[start : start + len(segment.tokens)], start + len(segment.tokens)
                states = np.concatenate([first, of_burst[index :: len(launched)]])[: len(tokens)]
                self._continue_at(segment.seq, segment.pos)
                before = self._state_before(segment.seq, segment.pos)
                inputs += [np.zeros_like(states[:1]) if before is None else before[None], states[:-1]]
                segments.append(Segment(segment.seq, segment.pos, tokens))
                self._last[segment.seq] = segment.pos + len(tokens), states[-1].copy()
            self._evaluate(segments, np.concatenate(inputs))

    def _continue_at(self, seq: int, position: int) -> None:
        """Empty a sequence that does not end at this position.

        The engine takes no gap in a sequence's positions, but lets an empty one start anywhere.
        """
        if self._context.length(seq) != position:
            self._context.clear([seq])

    def _evaluate(self, segments: list[Segment], hidden: Hidden) -> list[list[int]]:
        """Evaluate segments, and return what was sampled.

        A burst can leave more tokens than a batch holds, but samples none.
        """
        self._context.set_threads(self._target.handle.n_threads)
        if len(hidden) <= self._context.n_batch:
            return self._owner.batch.run(segments, abortable=False, hidden=hidden) or []
        start = 0
        for seq, pos, tokens, _, _ in segments:
            for offset in range(0, len(tokens), self._context.n_batch):
                part = tokens[offset : offset + self._context.n_batch]
                self._evaluate([Segment(seq, pos + offset, part)], hidden[start : start + len(part)])
                start += len(part)
        return []

    def chances(self, row: DecodeState, most: int) -> list[float]:
        chances = super().chances(row, most)
        return [] if self._owner.is_asleep or len(row.entry.tokens) > 1 else chances

    def propose(self, rows: Sequence[DecodeState], lengths: Sequence[int]) -> list[list[int]]:
        guesses = {row: row.entry.tokens.copy() for row in rows}  # each after the token that is pending
        states: dict[DecodeState, Hidden] = {}
        with self._forgiving():
            for row, length in zip(rows, lengths, strict=True):
                self._continue_at(row.seq, row.entry.position)
                if length:
                    before = self._state_before(row.seq, row.entry.position)
                    states[row] = np.zeros(self._context.n_embd_out, np.float32) if before is None else before
            for step in range(max(lengths)):
                going = [row for row, length in zip(rows, lengths, strict=True) if step < length]
                segments = [
                    Segment(row.seq, row.entry.position + step, guesses[row][-1:], 1, self._samplers[row.seq])
                    for row in going
                ]
                sampled = self._evaluate(segments, np.stack([states[row] for row in going]))
                if [NO_TOKEN] in sampled:
                    raise Error("the MTP layers' logits are not numbers")
                for row, tokens, state in zip(going, sampled, self._owner.batch.hidden(), strict=True):
                    guesses[row] += tokens
                    states[row] = state
            for row in states:
                self._context.trim(row.seq, row.entry.position)
        return [self._note(row, guesses[row][1:]) if row in states else [] for row in rows]

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        """Empty the cache if the block fails.

        No reply depends on this cache, so a failure costs only what it holds.
        """
        try:
            yield
        except ClosedError:
            raise
        except Error:
            self._start_afresh()

    def _start_afresh(self) -> None:
        self._context.wipe()
        self._last, self._has_missed_edits = {}, False
