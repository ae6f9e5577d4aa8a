"""Keeps each model's process: loads it when asked for, starts it again if it dies, and unloads it."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from .._wire.jobs import About, Gauges, Job, State
from .._wire.refusal import Refusal, unavailable
from ._child import STALE, Load, Recipe
from ._log import LogFormat, event
from ._process import Process, Ticket

_FIRST_DELAY, _LONGEST_DELAY = 0.5, 8  # seconds before a start that follows a failure
_SOUND = 60  # seconds of life after which earlier failures are forgotten


class Pool:
    """Models load one at a time, so each sees the memory that the last has taken."""

    def __init__(
        self, recipes: Sequence[Recipe], max_loaded: int | None, idle: float, log_format: LogFormat
    ) -> None:
        self._hosted = [Hosted(recipe, self) for recipe in recipes]
        self.models = {name: ModelAlias(name, each) for each in self._hosted for name in each.abouts}
        self.log_format = log_format
        self.idle = idle or math.inf
        self.loading = asyncio.Lock()
        self._max_loaded = max_loaded or len(recipes)
        self._supervisors: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._supervisors = [asyncio.create_task(model.supervise()) for model in self._hosted]

    async def close(self) -> None:
        for task in self._supervisors:
            task.cancel()
        await asyncio.wait(self._supervisors)

    def loaded(self) -> list[Hosted]:
        """List the loaded models in the order to unload them: idle before busy, longest unused first."""
        found = (model for model in self._hosted if model.is_loaded)
        return sorted(found, key=lambda model: (model.is_busy, model.last_used))

    @property
    def is_full(self) -> bool:
        return len(self.loaded()) >= self._max_loaded


@dataclass(frozen=True)
class ModelAlias:
    """What clients call a model. The names over one file share its process, and so its state."""

    name: str
    hosted: Hosted

    @property
    def state(self) -> State:
        return self.hosted.state

    @property
    def restarts(self) -> int:
        return self.hosted.restarts

    @property
    def about(self) -> About:
        about = self.hosted.abouts[self.name]
        if self.state != "ready":
            return replace(about, placement={})
        return replace(about, max_input_tokens=self.gauges.longest or about.max_input_tokens)

    @property
    def gauges(self) -> Gauges:
        return self.hosted.gauges.get(self.name, Gauges())

    def run(self, job: Job) -> AsyncGenerator[Any, None]:
        return self.hosted.run(Ticket(self.name, job))


class Hosted:
    """Keeps one file's weights loaded. Only `supervise` starts and stops their process."""

    def __init__(self, recipe: Recipe, pool: Pool) -> None:
        self.abouts = dict(recipe.abouts)
        self.state: State = "unloaded"
        self.restarts = 0
        self.last_used = time.monotonic()
        self._name, self._recipe, self._pool = ", ".join(self.abouts), recipe, pool
        self._process: Process | None = None  # while it holds memory
        self._waiting: dict[Ticket, None] = {}
        self._changed = asyncio.Event()
        self._unloaded = asyncio.Event()
        self._leaves_for: str | None = None  # it ends the jobs that it has, and takes no more
        self._is_closed = False
        self._failures = 0

    @property
    def is_loaded(self) -> bool:
        return self._process is not None

    @property
    def gauges(self) -> Mapping[str, Gauges]:
        return self._process.gauges if self._process else {}

    @property
    def is_busy(self) -> bool:
        return bool(self._process and self._process.tickets)

    async def run(self, ticket: Ticket) -> AsyncGenerator[Any, None]:
        self.last_used = time.monotonic()
        if self._is_closed:
            raise unavailable("the server is stopping")
        if self._process and self.state == "ready" and not self._leaves_for:
            self._process.submit(ticket)
        else:
            self._waiting[ticket] = None
            self._changed.set()
        try:
            while (result := await ticket.results.get()) is not None:
                if isinstance(result, Refusal):
                    raise result
                yield result
        finally:
            self._waiting.pop(ticket, None)
            ticket.cancel()

    async def unload(self, newcomer: str) -> None:
        self._leaves_for = newcomer
        self._unloaded.clear()
        self._changed.set()
        await self._unloaded.wait()

    async def supervise(self) -> None:
        try:
            while True:
                while not (self._waiting or self._should_restart()):
                    await self._change()
                if self._failures:
                    await asyncio.sleep(min(_FIRST_DELAY * 2 ** min(self._failures - 1, 10), _LONGEST_DELAY))
                await self._run_process()
        finally:
            self._is_closed = True
            self._fail(self._waiting, "is unloaded, since the server is stopping")

    def _on_change(self) -> None:
        if self._process and self._process.status is None:  # its last job has ended
            self.last_used = time.monotonic()
        self._changed.set()

    def _should_restart(self) -> bool:
        """Tell whether to restart.

        A model that is down is started again unasked, until it would have been unloaded anyway.
        """
        if self.state == "down" and self._seconds_left() <= 0:
            self.state = "unloaded"
        return self.state == "down"

    async def _run_process(self) -> None:
        """Try once to load, and serve until the process ends."""
        try:
            async with self._pool.loading:
                asking = list(self._waiting)  # those that come later get an attempt of their own
                process = await self._load(asking)
            if process:
                await self._serve(process)
        finally:
            if process := self._process:
                self._fail(process.tickets.values(), "is unloaded, since the server is stopping")
                await process.stop(self._recipe.keeps_conversations)
            self._process, self._leaves_for = None, None
            self._unloaded.set()

    async def _load(self, asking: list[Ticket]) -> Process | None:
        """Start a process, making room for it if need be.

        Only a request can push another model out. A restart cannot.
        """
        pool = self._pool
        if pool.is_full and not asking:
            self.state = "unloaded"
            return None
        began, reason = time.monotonic(), "a request" if asking else "a restart"
        asked = list(dict.fromkeys(ticket.name for ticket in asking)) or list(self.abouts)[:1]
        self.state = "down" if self.state == "down" else "loading"
        while asking and (rivals := [each for each in pool.loaded() if self._shares_a_worker(each)]):
            await rivals[0].unload(self._name)
        while pool.is_full:
            await pool.loaded()[0].unload(self._name)
        while True:
            others = pool.loaded() if asking else []
            process = self._process = Process(self._on_change)
            level = logging.getLogger("llamapy").level or logging.ERROR
            if_room = any(not each.is_busy for each in others)
            loaded = await process.start(Load(self._recipe, asked, if_room, level, pool.log_format))
            if not loaded.problem:
                self._take_note(loaded.abouts)
                seconds, placement = time.monotonic() - began, loaded.placement
                what = f"is loaded, in {seconds:.1f} s, for {reason}; layers: {placement}"
                event("load", f"{self._name} {what}", model=self._name, reason=reason, placement=placement)
                return process
            await process.stop()
            self._process = None
            if not (loaded.lacks_room and others):
                break
            for other in pool.loaded()[:1]:
                await other.unload(self._name)
        self.state, self._failures = "down", self._failures + 1
        self._report("load_failed", "cannot be loaded:", loaded.problem, logging.ERROR)
        self._fail(asking, f"cannot be loaded: {loaded.problem}")
        return None

    def _shares_a_worker(self, other: Hosted) -> bool:
        return not set(self._recipe.workers).isdisjoint(other._recipe.workers)

    async def _serve(self, process: Process) -> None:
        self.state, born = "ready", time.monotonic()
        waiting, self._waiting = self._waiting, {}
        for ticket in waiting:
            process.submit(ticket)
        while process.status is None and (process.tickets or self._is_wanted()):
            await self._change(math.inf if process.tickets else self._seconds_left())
        if process.status is None:
            self.state, self._failures = "unloaded", 0
            reason = f"to make room for {self._leaves_for}" if self._leaves_for else "since it was idle"
            self._report("unload", "is unloaded,", reason)
            return
        self.state, self.restarts = "down", self.restarts + 1
        self._failures = 1 + (self._failures if time.monotonic() - born < _SOUND else 0)
        problem = f"is being started again, since its process died ({process.cause_of_death})"
        event(
            "restart",
            f"{self._name} {problem}",
            logging.ERROR,
            model=self._name,
            reason=process.cause_of_death,
        )
        tickets, process.tickets = process.tickets.values(), {}
        self._waiting |= {
            ticket: None for ticket in tickets if process.status == STALE and not ticket.has_begun
        }
        self._fail([ticket for ticket in tickets if ticket not in self._waiting], problem)

    def _take_note(self, abouts: dict[str, About]) -> None:
        """Keep what a load has shown. A name's length stays that of its settings until its context opens."""
        for name, about in abouts.items():
            self.abouts[name] = replace(about, max_input_tokens=self.abouts[name].max_input_tokens)

    def _report(self, kind: str, what: str, reason: str, level: int = logging.INFO) -> None:
        event(kind, f"{self._name} {what} {reason}", level, model=self._name, reason=reason)

    def _is_wanted(self) -> bool:
        return not self._leaves_for and self._seconds_left() > 0

    def _seconds_left(self) -> float:
        return self.last_used + self._pool.idle - time.monotonic()

    async def _change(self, seconds: float = math.inf) -> None:
        self._changed.clear()
        timer = asyncio.get_running_loop().call_later(min(seconds, 3600), self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()

    def _fail(self, tickets: Iterable[Ticket], problem: str) -> None:
        """Tell each client, by the name that it asked for. The other names may be other tenants'."""
        for ticket in list(tickets):
            self._waiting.pop(ticket, None)
            ticket.results.put_nowait(unavailable(f"{ticket.name} {problem}"))
