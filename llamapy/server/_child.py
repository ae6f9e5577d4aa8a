"""The process of one file's weights, and of every name over them.

It reads jobs from stdin and writes their results to stdout, until stdin ends.
"""

from __future__ import annotations

import asyncio
import copy
import faulthandler
import logging
import os
import pickle
import re
import signal
import struct
import threading
import time
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NoReturn, Protocol

import llamapy

from .._util import host
from .._util.console import write_in_utf8
from .._util.errors import DeviceMemoryError
from .._util.pulse import Watch
from .._wire.jobs import About, Job, ServedModel
from .._wire.refusal import Refusal
from ._job_threads import JobThreads
from ._log import LogFormat, write_to_stderr

LENGTH = struct.Struct("<Q")
HEARTBEAT, LOADING = -1, 0  # the numbers of the messages that are about no job. Each job has a later one.
BEAT = 1.0  # seconds
MAX_MISSED = 15  # beats, after which a process or a worker counts as frozen
STALE = 75  # the exit status of a process that found its workers gone before it began a job
WORKER_FROZEN = 76
STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGBREAK")]  # Ctrl-Break

_IDLE = 2  # seconds without a request, after which a name's conversations are written to its cache_dir
_CLOSING = 50  # seconds to write them at the end


class Recipe(Protocol):
    """How to open one file, and the names over it. It must survive pickling."""

    @property
    def abouts(self) -> Mapping[str, About]:
        """Its names, and what is known of each without loading it."""

    @property
    def workers(self) -> list[str]:
        """The addresses of the workers that it uses. Each serves one process at a time."""

    @property
    def device_names(self) -> Mapping[str, str]:
        """What the operator calls each device that has another name in its process."""

    @property
    def keeps_conversations(self) -> bool: ...

    def open(self) -> dict[str, ServedModel]:
        """Load the weights, but no context."""

    def has_room(self) -> bool: ...
    def check_workers(self) -> None:
        """Raise `DeviceError` if a worker is gone."""


@dataclass(frozen=True)
class Load:
    """Tells a process what to load.

    With `if_room`, a model that would be cramped does not load, so that another can be unloaded first.

    The contexts of the names in `asked` are opened at once, and those of the others when they are first
    needed.
    """

    recipe: Recipe
    asked: list[str]
    if_room: bool
    log_level: int
    log_format: LogFormat


@dataclass(frozen=True)
class Loaded:
    problem: str | None = None
    lacks_room: bool = False
    abouts: dict[str, About] = field(default_factory=dict)
    placement: str = ""


def packed(number: int, message: Any) -> bytes:
    """Pack a message for the pipe. None ends a job's results, or from the server, cancels the job."""
    return pickle.dumps((number, message), pickle.HIGHEST_PROTOCOL)


def write_packed(pipe: BinaryIO, data: bytes) -> None:
    pipe.writelines([LENGTH.pack(len(data)), data])
    pipe.flush()


class _Child:
    def __init__(self, source: BinaryIO, sink: BinaryIO) -> None:
        self._source, self._sink, self._sending = source, sink, threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._threads = JobThreads()
        self._loop.set_default_executor(self._threads)
        self._served: dict[str, ServedModel] = {}
        self._tasks: dict[int, asyncio.Task[Refusal | None]] = {}
        self._n_running: Counter[str] = Counter()
        self._flushes: dict[str, asyncio.TimerHandle] = {}

    def _read(self, size: int) -> bytes:
        if len(data := self._source.read(size)) < size:
            raise EOFError
        return data

    def _receive(self) -> tuple[int, Any]:
        """Read a message, or end the process. Stdin ends however the server ends, even by SIGKILL."""
        try:
            (size,) = LENGTH.unpack(self._read(LENGTH.size))
            number, message = pickle.loads(self._read(size))
        except (EOFError, OSError):
            self._end()
        return number, message

    def _end(self) -> NoReturn:
        """Close the contexts, and exit. Closing a context writes its conversations to any cache_dir."""
        faulthandler.dump_traceback_later(_CLOSING, exit=True)
        try:
            for served in self._served.values():
                if served.opened_context:
                    served.opened_context.close()
        finally:
            os._exit(0)

    def _send(self, number: int, message: Any) -> None:
        data = packed(number, message)
        with self._sending, suppress(OSError):  # stdin has ended too
            write_packed(self._sink, data)

    def serve(self) -> None:
        load: Load = self._receive()[1]
        write_to_stderr(load.log_format)
        logging.getLogger("llamapy").setLevel(load.log_level)
        for target in (self._listen, self._beat):
            threading.Thread(target=target, args=[load.recipe], daemon=True).start()
        loaded = self._load(load)
        self._send_gauges()
        self._send(LOADING, loaded)
        warnings.simplefilter("ignore")  # from here on they are about requests, and may quote them
        self._loop.run_forever()

    def _load(self, load: Load) -> Loaded:
        try:
            if load.if_room and not load.recipe.has_room():
                return Loaded("there is not enough free memory", lacks_room=True)
            self._served = load.recipe.open()
            for name in load.asked:  # a fault in the settings of one of several names fails only its requests
                with suppress(*([llamapy.LoadError] if len(self._served) > 1 else [])):
                    self._served[name].open_main()
        except (llamapy.Error, OSError, ValueError, TypeError) as error:
            return Loaded(str(error), isinstance(error, DeviceMemoryError))
        abouts, names = {name: each.about for name, each in self._served.items()}, load.recipe.device_names
        for name, about in abouts.items():
            abouts[name] = replace(about, placement={names.get(d, d): n for d, n in about.placement.items()})
        summary = next(iter(self._served.values())).model.placement.summary
        return Loaded(
            abouts=abouts, placement=re.sub(r"\w+", lambda word: names.get(word[0], word[0]), summary)
        )

    def _beat(self, recipe: Recipe) -> None:
        """Send heartbeats, and watch the workers.

        The engine computes without the GIL, so this goes on through the longest prompt.
        """
        watches = [Watch(address) for address in recipe.workers]
        while True:
            self._send_gauges()
            if max([watch.n_missed() for watch in watches], default=0) >= MAX_MISSED:
                os._exit(WORKER_FROZEN)
            time.sleep(BEAT)

    def _send_gauges(self) -> None:
        """Send a heartbeat, which has each name's gauges."""
        self._send(HEARTBEAT, {name: each.gauges for name, each in self._served.items()})

    def _listen(self, recipe: Recipe) -> None:
        while True:
            number, asked = self._receive()
            if asked is not None and not self._tasks:
                try:
                    recipe.check_workers()  # one that has restarted has lost the weights
                except llamapy.DeviceError:
                    os._exit(STALE)
            self._loop.call_soon_threadsafe(self._take, number, asked)
            del asked  # or it stays until the next one comes

    def _take(self, number: int, asked: tuple[str, Job] | None) -> None:
        if asked is not None:
            task = self._tasks[number] = self._loop.create_task(self._run(number, *asked))
            task.add_done_callback(lambda _: self._end_job(number))
        elif number in self._tasks:
            self._tasks[number].cancel()

    def _end_job(self, number: int) -> None:
        """Send a job's last message. A cancelled one gets that too, to show that its memory is free."""
        task = self._tasks.pop(number)
        refusal = None if task.cancelled() else task.result()
        if refusal:
            self._send_gauges()
        self._send(number, refusal)

    async def _run(self, number: int, name: str, job: Job) -> Refusal | None:
        self._n_running[name] += 1
        try:
            async with self._threads.waited_for(), aclosing(self._served[name].run(job)) as results:
                async for result in results:
                    self._send(number, result)
            return None
        except Refusal as refusal:
            return copy.copy(refusal)  # without its traceback, which holds the job
        finally:
            self._n_running[name] -= 1
            if name in self._flushes:
                self._flushes[name].cancel()
            self._flushes[name] = self._loop.call_later(_IDLE, self._flush, name)

    def _flush(self, name: str) -> None:
        """Write an idle name's conversations to disk, so that they outlive a crash."""
        context = self._served[name].opened_context
        if context and not self._n_running[name]:
            self._loop.run_in_executor(None, context.flush)


def main() -> None:
    # A service manager or a console signals every process at once, and the server has requests to finish.
    for number in (signal.SIGINT, *STOP_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    write_in_utf8()
    host.return_large_blocks()
    host.widen_pipe(0)
    source, sink = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # engines print
    # On Windows, a library that looks at stdin as it loads would wait for the thread that reads it.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _Child(source, sink).serve()
