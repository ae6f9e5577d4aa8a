"""Decides whether to ask for a larger cache, and remembers what the memory would not allow."""

from __future__ import annotations

import math

from ..step import GrowStep, Limits


class Growth:
    def __init__(self) -> None:
        self._refused: dict[bool, int] = {}  # the fewest cells that could not be had, by `is_for_one`

    def step_for(self, n_needed: int, limits: Limits, is_for_one: bool = False) -> GrowStep | None:
        """Ask for these cells, unless the cache has them, or is as large as it can get."""
        n_cells = min(n_needed, limits.n_ctx_limit)
        may_fit = limits.n_ctx < n_cells < self._refused.get(is_for_one, math.inf)
        return GrowStep(n_cells, is_for_one) if may_fit else None

    def refuse(self, step: GrowStep) -> None:
        self._refused[step.is_for_one] = step.n_cells

    def try_again(self) -> None:
        """Forget the refusals, since memory may have been freed. Asking is too slow to do at every step."""
        self._refused.clear()
