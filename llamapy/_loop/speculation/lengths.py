"""How much of a draft is worth checking.

The rule counts tokens and never reads the clock, so that a seed repeats.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..._loading.step_cost import StepCost
from ..._safe.batch import DraftWatch
from ..decode_state import DecodeState
from ..step import Limits
from .drafter import Drafter

_LEAST_GAIN = 1.1  # the chances and the costs are both rough

Chances = Sequence[Sequence[float]]  # for each request, as `Drafter.chances` gives them


def draft_lengths(
    chances: Chances, n_pending: int, cost: float, limits: Limits, step_cost: StepCost
) -> list[int]:
    """Choose the lengths that are expected to make the most tokens for their cost.

    The likeliest tokens go in first. Recurrent state can step back only if all drafts are of one length,
    since the engine would otherwise cut the batch into several.
    """
    n_rows = len(chances)
    if limits.can_truncate:
        ranked = sorted((-chance, row) for row, each in enumerate(chances) for chance in each)
    else:
        ranked = [
            (-chance, row) for column in zip(*chances, strict=False) for row, chance in enumerate(column)
        ]
    lengths, expected = [0] * n_rows, float(n_rows)
    best, best_rate = lengths.copy(), _LEAST_GAIN * n_rows / step_cost(n_pending)
    for count, (negated, row) in enumerate(ranked[: _room(n_pending, limits, step_cost)], 1):
        lengths[row] += 1
        expected -= negated
        rate = expected / (step_cost.with_drafts(n_pending + count) + cost * max(lengths))
        if rate > best_rate and (limits.can_truncate or count % n_rows == 0):
            best, best_rate = lengths.copy(), rate
    return best


def _room(n_pending: int, limits: Limits, step_cost: StepCost) -> int:
    return int(max(0, min(limits.n_scored, min(limits.n_ubatch, step_cost.most_tokens) - n_pending)))


class DraftRule:
    """Applies that rule to the steps of one context."""

    def __init__(self, drafter: Drafter, limits: Limits, step_cost: StepCost) -> None:
        self._drafter, self._limits, self._step_cost = drafter, limits, step_cost
        self._longest = drafter.longest if limits.can_truncate else min(drafter.longest, limits.n_rs_seq)
        self._watches: dict[int, DraftWatch] = {}

    def fill(self, rows: Sequence[DecodeState]) -> bool:
        """Give each request as long a draft as is expected to pay. Returns whether any has one."""
        drafter, limits = self._drafter, self._limits
        chances = [drafter.chances(row, min(self._longest, row.room)) for row in rows]
        if not any(chances) or not (limits.can_truncate or _share_a_micro_batch(rows, limits)):
            return False
        n_pending = sum(len(row.entry.tokens) for row in rows)
        lengths = draft_lengths(chances, n_pending, drafter.cost, limits, self._step_cost)
        if not any(lengths):
            return False
        drafts = drafter.propose(rows, lengths)
        most = self._longest if limits.can_truncate else min(map(len, drafts))
        for row, draft in zip(rows, drafts, strict=True):
            row.draft = draft[:most]
        return any(row.draft for row in rows)

    def watch(self, n_rows: int) -> DraftWatch:
        """Return the thresholds at which a burst stops to try a draft."""
        if n_rows not in self._watches:
            cost = self._step_cost
            counts = range(1, _room(n_rows, self._limits, cost) + 1) if self._drafter.guesses_in_shim else ()
            gains = (_LEAST_GAIN * cost.with_drafts(n_rows + count) / cost(n_rows) for count in counts)
            self._watches[n_rows] = DraftWatch([n_rows * (gain - 1) - 1e-3 for gain in gains], self._longest)
        return self._watches[n_rows]


def _share_a_micro_batch(rows: Sequence[DecodeState], limits: Limits) -> bool:
    """Tell whether the rows fit one micro-batch.

    For recurrent state, that takes parts of one length. Separate caches must also be neighbours.
    """
    are_neighbours = limits.n_streams == 1 or rows[-1].seq - rows[0].seq == len(rows) - 1
    return are_neighbours and len({len(row.entry.tokens) for row in rows}) == 1
