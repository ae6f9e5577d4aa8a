"""One generating request's part in a step: its pending tokens, any draft, and what was sampled after them."""

from __future__ import annotations

from .._safe.batch import BatchHandle, Segment
from .._util.errors import Error
from .sampling import RequestSampler
from .step import Entry, Result


class DecodeState:
    """One reply's part in a batch.

    `room` is how many more tokens the sequence may take in this step, after the entry's own.
    """

    def __init__(self, entry: Entry, sampler: RequestSampler, room: int) -> None:
        self.entry, self.sampler, self.room = entry, sampler, room
        self.request, self.seq = sampler.request, entry.seq
        self.draft: list[int] = []

    def segment(self) -> Segment:
        entry, chain = self.entry, self.sampler.chain if self.sampler.samples_in_shim else None
        return Segment(self.seq, entry.position, entry.tokens + self.draft, 1 + len(self.draft), chain)

    def read(self, batch: BatchHandle, row: int, sampled: list[int], result: Result) -> None:
        """Add the tokens that the shim has `sampled` to `result`, and check the draft, from logits `row` on.

        Each token is sampled as it would be with no draft, and a drafted token is kept only if it is that
        one. So a draft changes the speed, and never the distribution.
        """
        sampler, samples = self.sampler, result.samples
        result.cached = cached = self.entry.tokens + sampled[:-1]
        try:
            sampler.take(sampled if sampler.samples_in_shim else [sampler.choose_in(batch, row)], samples)
            for token in self.draft:
                if samples[-1].ends_reply or samples[-1].tokens != [token]:
                    break
                cached.append(token)
                result.n_accepted += 1
                sampler.take([sampler.choose_in(batch, row + result.n_accepted)], samples)
        except Error:
            batch.logits(row + result.n_accepted)  # raises `NonFiniteError` if the fault is the model's
            raise
        n_added = len(cached) - len(self.entry.tokens) + len(samples[-1].tokens)
        has_ended = samples[-1].ends_reply or sampler.has_reached_stop() or not batch.goes_on
        result.goes_on = n_added <= self.room and not has_ended
