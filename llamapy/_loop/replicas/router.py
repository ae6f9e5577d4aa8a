"""Gives each request of a context to one replica's loop."""

from __future__ import annotations

import copy
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Sequence

from ..._safe import process
from ..._safe.context import ContextHandle
from ..._util.errors import Error
from ..._util.prefixes import common_prefix
from ..generation import GenerationLoop
from ..loop import OWN_CONTEXT, Taker
from ..outputs import RequestOutput
from .choice import Standing, choose


class _Replica:
    """A loop, and the requests that it has had last. Their prompts may not be in its cache yet."""

    def __init__(self, loop: GenerationLoop) -> None:
        self.loop, self.last_used = loop, 0
        self.latest: deque[weakref.ref[RequestOutput]] = deque(maxlen=2 * loop.n_seq_max)

    def standing(self, request: RequestOutput) -> Standing:
        latest = [output for reference in list(self.latest) if (output := reference()) and not output.done]
        under_way = [output.request.tokens for output in latest if not output.is_over]
        n_open = self.loop.n_open - (len(latest) - len(under_way))
        if not request.request.cache_prompt:
            return Standing(n_open, self.last_used)
        tokens, n_common = request.request.tokens, 0
        for other in under_way:
            if other[n_common : n_common + 1] == tokens[n_common : n_common + 1]:  # or it cannot be longer
                n_common = max(n_common, common_prefix(other, tokens))
        return Standing(n_open, self.last_used, self.loop.longest_match(tokens), n_common)


class Router(Taker[RequestOutput]):
    """Stands in for one loop. It only chooses where a request goes: each loop schedules its own."""

    what = "context"

    def __init__(self, loops: Sequence[GenerationLoop]) -> None:
        self._loops, self._replicas = loops, list(map(_Replica, loops))
        self._choosing, self._clock = threading.RLock(), itertools.count(1)
        self._keeps_together = False
        self._home: int | None = None  # where its first request went, if it keeps them together
        self.max_length = min(loop.max_length for loop in loops)
        self.n_places = sum(loop.n_places for loop in loops)

    def together(self) -> Router:
        """Return a router that sends all its requests wherever the first goes."""
        other = copy.copy(self)
        other._keeps_together = True
        return other

    @property
    def context(self) -> ContextHandle:
        return self._loops[self._home or 0].context

    @property
    def adapters(self) -> str:
        return self._loops[self._home or 0].adapters

    def check_open(self) -> None:
        for loop in self._loops:
            loop.check_open()

    def submit(self, output: RequestOutput) -> None:
        """Queue a request. Raises as a loop does."""
        process.claim_compute()
        self.check_open()
        refuse_own_thread(self._loops)
        with self._choosing:
            output.replica = self._choose(output) if self._home is None else self._home
            replica = self._replicas[output.replica]
            replica.loop.submit(output)
            replica.last_used = next(self._clock)
            replica.latest.append(weakref.ref(output))
            if self._keeps_together:
                self._home = output.replica

    def _choose(self, output: RequestOutput) -> int:
        return choose([each.standing(output) for each in self._replicas], self._loops[0].n_places)

    def cancel(self, output: RequestOutput) -> None:
        if not (output.done or output.cancelled):
            output.cancelled = True  # first, so that a loop which has yet to be chosen will see it
            self._loops[output.replica].withdraw(output)

    def wake(self) -> None:
        for loop in self._loops:
            loop.wake()


Requests = GenerationLoop | Router


def refuse_own_thread(loops: Sequence[GenerationLoop]) -> None:
    """Raise `Error` on a replica's thread. Two replicas that used each other would wait for ever."""
    if any(loop.is_own_thread() for loop in loops):
        raise Error(OWN_CONTEXT)
