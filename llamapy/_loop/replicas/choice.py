"""Chooses a request's replica: the one that has most of its prompt, unless that one is much busier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..scheduling.admission import WORTH_SHARING

_WORTH_A_PLACE = 256  # tokens of a common prefix, for which a replica may have one request more than another


class Standing(NamedTuple):
    """What one replica has, for one request."""

    n_open: int  # requests that run or wait
    last_used: int
    n_cached: int = 0  # leading tokens of the prompt that are in its cache
    n_common: int = 0  # those that one of its open requests begins with too

    @property
    def n_matched(self) -> int:
        return max(self.n_cached, self.n_common)


def choose(replicas: Sequence[Standing], n_places: int) -> int:
    """Return a replica's number. Each runs `n_places` requests at once.

    A conversation of its own stays where it is until it would have to queue beside an idle replica. A prefix
    that many share, such as a system prompt, is soon worth evaluating on every replica.
    """
    by_load = sorted(range(len(replicas)), key=lambda n: (replicas[n].n_open, replicas[n].last_used))
    idlest = replicas[by_load[0]]
    for number in sorted(by_load, key=lambda n: -replicas[n].n_matched):
        each = replicas[number]
        n_gained, lead = each.n_matched - idlest.n_matched, each.n_open - idlest.n_open
        is_own = each.n_cached - max(each.n_common, idlest.n_matched) >= WORTH_SHARING
        most_lead = n_places - 1 if is_own else min(n_gained // _WORTH_A_PLACE, n_places // 2)
        if n_gained >= WORTH_SHARING and lead <= most_lead:
            return number
    return by_load[0]
