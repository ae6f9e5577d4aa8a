"""Lists of token ids."""

from __future__ import annotations

import itertools
import operator


def common_prefix(a: list[int], b: list[int]) -> int:
    """Count how many leading tokens are the same."""
    shorter = min(len(a), len(b))
    if a[:shorter] == b[:shorter]:  # the usual case, and ten times as quick
        return shorter
    differing = itertools.compress(itertools.count(), map(operator.ne, a, b))
    return next(differing)
