"""Gives a context's commands to each of its replicas' loops, of which there may be only one."""

from __future__ import annotations

import _thread
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ..._safe import process
from ..._util.errors import Error
from ..commands import Command, Flush, SetAdapters, Sleep
from ..generation import GenerationLoop
from ..loop import close_together
from ..outputs import CommandOutput
from ..store.store import ConversationStore
from .router import refuse_own_thread


class Control:
    """Each call waits until its command is done, and the disk has the conversations. Requests go on."""

    def __init__(self, loops: Sequence[GenerationLoop], store: ConversationStore) -> None:
        self._loops, self._store = loops, store
        self._adapters = [SetAdapters({}, "") for _ in loops]

    def sleep(self) -> None:
        self._carry_out([Sleep() for _ in self._loops])

    def flush(self) -> None:
        self._loops[0].check_open()
        if self._store.has_disk:
            self._carry_out([Flush() for _ in self._loops])

    def set_adapters(self, commands: list[SetAdapters]) -> None:
        """Change every replica's adapters. If one cannot, or the wait is interrupted, all keep the old."""
        try:
            self._carry_out(commands)
        except BaseException:
            if len(self._loops) > 1 and not any(loop.is_own_thread() for loop in self._loops):
                for loop, old in zip(self._loops, self._adapters, strict=False):
                    with suppress(Error):
                        loop.submit(CommandOutput(replace(old)))
            raise
        self._adapters = [] if self._loops[0].closed else commands

    def close(self) -> None:
        """Close the loops. On the thread of one, it cannot wait for the others, which may be closing too."""
        loops, self._adapters = self._loops, []
        if len(loops) > 1 and any(loop.is_own_thread() for loop in loops) and not process.exiting:
            for loop in loops:
                loop.begin_closing()
            _thread.start_new_thread(close_together, (loops,))
        else:
            close_together(loops)

    def _carry_out(self, commands: Sequence[Command]) -> None:
        self._loops[0].check_open()
        process.claim_compute()
        refuse_own_thread(self._loops)
        self._store.write_missing()
        outputs = list(map(CommandOutput, commands))
        try:
            for loop, output in zip(self._loops, outputs, strict=True):
                loop.submit(output)
            for output in outputs:
                output.wait()
        finally:
            for loop, output in zip(self._loops, outputs, strict=True):
                loop.cancel(output)
        for output in outputs:
            output.raise_failure()
        self._store.wait_until_written()
