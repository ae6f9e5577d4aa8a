"""Decides whether to ask for a larger cache, and remembers what the memory would not allow."""

from __future__ import annotations

import math

from ..step import GrowStep, Limits


class Growth:
    def __init__(self) -> None:
        self._refused = math.inf  # the fewest cells that could not be had

    def step_for(self, n_needed: int, limits: Limits) -> GrowStep | None:
        """Ask for these cells, unless the cache has them, or is as large as it can get."""
        n_cells = min(n_needed, limits.n_ctx_limit)
        return GrowStep(n_cells) if limits.n_ctx < n_cells < self._refused else None

    def refuse(self, n_cells: int) -> None:
        self._refused = n_cells

    def try_again(self) -> None:
        """Forget the refusal, since memory may have been freed. Asking is too slow to do at every step."""
        self._refused = math.inf
