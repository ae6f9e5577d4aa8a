"""Chooses the cache's layout from the load, for a context whose attention reads other sequences' cells too.

A shared cache holds a common prefix once, and lets one request have all of it. But each token then pays for
every cell up to the last in use. With a stream for each sequence, it pays only for the longest.

A change of layout copies every cell. So it is made when the work that it would have saved so far adds up to
that cost, or when a request cannot run without it. The rule counts tokens, and never reads the clock.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..step import BatchResult, BatchStep, LayoutStep
from .manager import KVCacheManager
from .slot import Slot

# Costs are in cells copied.
_NEW_CONTEXT = 1024
_READS_ON_CPU, _READS_ON_GPU = 32, 2048  # how many times a token reads a cell, in the time of one copy
_GAP = 128  # in the ids of the streams that run, which makes the engine read all the weights again
_WORTH_MOVING = 0.75  # the share of the cells that a token may still read afterwards
_HEADROOM = 256  # cells, at the end of the longest stream
_MOST_SPARE = 3  # streams are all as long as the longest, and may have this many cells for each in use

Lengths = Mapping[Slot, int]  # of the running requests, with their tokens that are not in the cache yet


class Layouts:
    def __init__(self, cache: KVCacheManager) -> None:
        self._cache = cache
        self._wasted = 0.0
        self._may_share = self._may_divide = True  # until there has been no memory for that

    @property
    def is_binding(self) -> bool:
        """Whether the layout limits the requests' number and length, and another could be chosen."""
        limits = self._cache.limits
        return limits.most_streams > 1 and limits.n_streams > 1

    def note(self, step: BatchStep, outcome: BatchResult) -> None:
        """Count what the layout has cost a batch, and any burst after it."""
        limits, slots = self._cache.limits, self._cache.slots
        if limits.most_streams == 1:
            return
        seqs, results = {entry.seq for entry in step.entries}, outcome.results.values()
        if limits.n_streams > 1:
            n_gaps = sum(seq + 1 not in seqs for seq in seqs) - 1
            self._wasted += _GAP * n_gaps * max(1, *(len(result.samples) for result in results))
        else:
            reach, made = self._cache.reach, outcome.results
            n_reads = sum((reach - slots[e.seq].length) * len(made[e.request].cached) for e in step.entries)
            self._wasted += n_reads / (_READS_ON_GPU if limits.on_gpu else _READS_ON_CPU)

    @property
    def is_due(self) -> bool:
        """Whether enough has been wasted to pay for a change."""
        return self._cache.limits.most_streams > 1 and self._wasted > _NEW_CONTEXT + self._cache.n_cells_used

    def step_for_speed(self, running: Lengths) -> LayoutStep | None:
        """Choose a layout that wastes much less. If there is none, the count starts again."""
        step, cache = self._best(running, ()), self._cache
        if step and cache.limits.n_streams == 1:
            n_read = cache.n_cells_without(step.evicted) if step.is_shared else max(running.values())
            step = step if n_read + _HEADROOM < _WORTH_MOVING * cache.reach else None
        if not step:
            self._wasted = 0
        return step

    def step_for_room(self, running: Lengths, joining: Sequence[int]) -> LayoutStep | None:
        """Choose a layout for requests that the streams are too short or too few for."""
        return self._best(running, joining) if self.is_binding else None

    def settle(self, step: LayoutStep, is_done: bool) -> None:
        self._wasted = 0
        self._may_share &= is_done or not step.is_shared
        self._may_divide &= is_done or step.is_shared

    def try_again(self) -> None:
        """Forget the refusals, since memory may have been freed."""
        self._may_share = self._may_divide = True

    def _best(self, running: Lengths, joining: Sequence[int]) -> LayoutStep | None:
        cache, limits = self._cache, self._cache.limits
        evicted = cache.free_to_leave()
        staying = [slot for slot in cache.slots if slot.length and not slot.busy and slot not in evicted]
        kept = [*running, *staying]  # so that those which run are neighbours
        lengths = [*running.values(), *(slot.length for slot in staying), *joining]
        n_streams = min(limits.most_streams, 1 << (len(lengths) - 1).bit_length())
        n_cells = n_streams * max(max(lengths) + _HEADROOM, limits.least_length)
        n_to_come = sum(lengths) - sum(slot.length for slot in kept)
        is_compact = n_streams * max(lengths) <= _MOST_SPARE * (cache.n_cells_without(evicted) + n_to_come)
        order = [slot.seq for slot in kept]
        if n_streams > 1 and is_compact and n_cells <= limits.n_ctx_limit and self._may_divide:
            return LayoutStep(n_streams, n_cells, order, evicted)
        if not self._may_share:
            return None
        if limits.n_streams == 1:
            return LayoutStep(1, limits.n_ctx, None, evicted)
        return LayoutStep(1, sum(slot.length for slot in kept), order, evicted)
