"""llamapy on workers of one thread each, which stand in for GPUs."""

from __future__ import annotations

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property

import llamapy

from . import workload as work

_STREAMS = 16
_LAYOUTS = {"one": (1, 1), "split": (2, 1), "replicas": (2, 2)}  # workers, and copies


def _start_worker() -> llamapy.Device:
    command = [sys.executable, "-m", "llamapy", "worker", "--port", "0", "--threads", "1"]
    worker = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert worker.stderr
    return llamapy.connect(worker.stderr.readline().split()[-1])[0]


class OnWorkers:
    def __init__(self, setup: work.Setup) -> None:
        self._setup, self._context = setup, cache(self._open)

    def _open(self, layout: str) -> llamapy.Context:
        n_workers, replicas = _LAYOUTS[layout]
        devices = [_start_worker() for _ in range(n_workers)]
        return llamapy.Model(self._setup.model, devices=devices, replicas=replicas).context()

    def streams(self, layout: str, count: int | str = _STREAMS) -> int:
        context, prompts = self._context(layout), [work.fresh_tokens(8) for _ in range(int(count))]

        def read(prompt: list[int]) -> int:
            stream = context.stream(prompt, max_tokens=work.STREAM_TOKENS, ignore_eos=True)
            return sum(len(chunk.tokens) for chunk in stream)

        with ThreadPoolExecutor(len(prompts)) as pool:
            return sum(pool.map(read, prompts))

    @cached_property
    def _twin(self) -> subprocess.Popen[str]:
        command, pipe = [sys.executable, "-m", "benchmark.on_workers", sys.argv[1]], subprocess.PIPE
        twin = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        assert twin.stdout and twin.stdout.readline()
        return twin

    def two_processes(self) -> int:
        assert self._twin.stdout
        print("streams one", _STREAMS // 2, file=self._twin.stdin, flush=True)
        return self.streams("one", _STREAMS // 2) + int(json.loads(self._twin.stdout.readline())[0])

    def reused(self, layout: str) -> int:
        """Count the cached tokens of many users' second turns."""
        context = self._context(layout)

        def converse(prompt: list[int]) -> int:
            reply = context.generate(prompt, max_tokens=16, ignore_eos=True)
            return context.generate(
                prompt + reply.tokens + work.SHORT_PROMPT, max_tokens=1
            ).usage.cached_tokens

        with ThreadPoolExecutor(_STREAMS) as pool:
            return sum(pool.map(converse, [work.fresh_tokens(64) for _ in range(_STREAMS)]))


if __name__ == "__main__":
    work.serve(OnWorkers)
