"""Runs the cases of `cases.py` on this machine's GPUs, and then times them against a bare decode loop."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmark.bare import Bare
from benchmark.ours import Ours
from benchmark.workload import COLUMNS, N_CTX, Setup
from generated import shaped_models, tiny_models

import llamapy
from llamapy._util import host

from .cases import CASES

LAYERS, WIDTH, N_VOCAB = 7, 512, 16_000
PATIENCE = 600  # seconds for one case. A driver may have shaders to compile.


def start_worker(stack: ExitStack) -> str:
    command = [sys.executable, "-m", "llamapy", "worker", "--port", "0", "--threads", "1"]
    worker = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(worker.kill)
    assert worker.stderr
    for line in worker.stderr:
        if line.startswith("listening on"):
            return line.split()[-1]
    sys.exit("a split needs two GPUs, or an engine with RPC")


def passes(case: str, path: Path, workers: list[str]) -> bool:
    command = [sys.executable, "-m", "gpu_check.cases", case, str(path), *workers]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    except subprocess.TimeoutExpired:
        print(f"FAILED  {case}: it did not end in {PATIENCE} seconds", flush=True)
        return False
    failure = f"FAILED  {case}: status {done.returncode}\n{done.stderr[-1000:]}"
    print(failure if done.returncode else done.stdout.strip(), flush=True)
    return done.returncode == 0


def against(baseline: Callable[[], int], ours: Callable[[], int], rounds: int) -> tuple[float, float]:
    """Return our tokens a second, and their ratio to the baseline's. The first round only warms up."""
    rates = []
    for work in (baseline, ours) * (rounds + 1):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    ratios = [a / b for a, b in zip(rates[3::2], rates[2::2], strict=True)]
    return statistics.median(rates[3::2]), statistics.median(ratios)


def speeds(path: Path, rounds: int, streams: list[int], steps: int) -> Iterator[str]:
    setup = Setup(str(path), "", "", threads=min(8, host.cores()))
    bare, ours = Bare(setup, n_gpu_layers=999), Ours(setup, n_gpu_layers="auto")
    rate, ratio = against(bare.prompt, ours.prompt, rounds)
    yield f"prompt: {rate:,.0f} tokens/s, {ratio:.2f} of the bare loop"
    for count in streams:
        task, target = ("model", str(count), str(steps)), 0.95 if count == 1 else 0.9
        for column in COLUMNS:
            rate, ratio = against(partial(bare.survey, *task), partial(ours.survey, *task, column), rounds)
            figures = f"{rate:,.0f} tokens/s, {ratio:.2f} of the bare loop"
            yield f"{count} at once, {column}: {figures}; target {target}"
    rate, ratio = against(partial(ours.long_prompts, "shared"), partial(ours.long_prompts, "each"), rounds)
    yield f"long prompts, kv_unified=False: {rate:,.0f} tokens/s, {ratio:.2f} of one shared cache"


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu-check", description=__doc__)
    parser.add_argument("--model", type=Path, help="a GGUF file to time, in place of a small generated one")
    parser.add_argument("--shape", choices=shaped_models.SHAPES, help="time random weights of this shape")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=9, help="of timing; 0 times nothing")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=CASES, metavar="CASE")
    parser.add_argument("--no-gpu", action="store_true", help="try this script out on two workers")
    arguments = parser.parse_args()

    gpus = [device for device in llamapy.devices() if device.kind in ("gpu", "igpu")]
    if not gpus and not arguments.no_gpu:
        sys.exit("this engine sees no GPU; docs/devices.md says how to build for one")
    with ExitStack() as stack:
        workers = [start_worker(stack) for _ in range(2 - len(gpus))]
        print(f"llama.cpp {llamapy.engine().version}")
        print(*(f"{gpu.name}: {gpu.description}" for gpu in gpus), *workers, sep="\n")
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
        tiny_models.write(path, width=WIDTH, layers=LAYERS, n_ctx=N_CTX, filler=N_VOCAB)
        results = [passes(case, path, workers) for case in arguments.cases]
        if arguments.shape:
            path = shaped_models.write(path.with_name("shaped.gguf"), arguments.shape)
        if arguments.rounds:
            for line in speeds(arguments.model or path, arguments.rounds, arguments.streams, arguments.steps):
                print(line, flush=True)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
