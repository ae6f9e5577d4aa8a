"""Checks offload, a split, threads and speed on this machine's GPUs, against its CPU."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import shaped_models
import tiny_models
from benchmark.bare import Bare
from benchmark.ours import Ours
from benchmark.workload import COLUMNS, N_CTX, Setup

import llamapy

LAYERS, WIDTH, N_VOCAB = 7, 512, 16_000
TOLERANCE = 0.05  # of logits whose deviation is about 1. GPUs multiply in half precision.

Result = tuple[str, bool]


def start_worker(stack: ExitStack) -> llamapy.Device:
    command = [sys.executable, "-m", "llamapy", "worker", "--port", "0", "--threads", "1"]
    worker = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(worker.kill)
    assert worker.stderr
    for line in worker.stderr:
        if line.startswith("listening on"):
            return llamapy.connect(line.split()[-1])[0]
    sys.exit("a split needs two GPUs, or an engine with RPC")


def logits(model: llamapy.Model, seed: int) -> np.ndarray:
    """After a prompt, and then after one more token, since backends have other kernels for each."""
    with model.context(n_ctx=256) as context:
        sequence = context.sequence().feed(np.random.default_rng(seed).integers(3, 259, 100))
        return np.stack([sequence.logits, sequence.fork().feed([5]).logits])


def placements(path: Path, first: str, second: str) -> Iterator[Result]:
    with llamapy.Model(path, n_gpu_layers=0) as model:
        expected = [logits(model, seed) for seed in range(8)]
    cases: dict[str, tuple[llamapy.ModelOptions, list[str]]] = {
        "auto": ({"devices": [first]}, [first] * 8),
        "partial offload": ({"devices": [first], "n_gpu_layers": 3}, ["CPU"] * 5 + [first] * 3),
        "split 3,1": ({"tensor_split": {first: 3, second: 1}}, [first] * 6 + [second] * 2),
        "split 0,1": ({"tensor_split": {first: 0, second: 1}}, [second] * 8),
        "override": ({"devices": [first], "tensor_overrides": {"ffn_": "CPU"}}, [first] * 8),
    }
    for name, (options, layers) in cases.items():
        with llamapy.Model(path, **options) as model, ThreadPoolExecutor(4) as pool:
            yield (
                f"{name}: layers on {' '.join(model.placement.layers)}",
                list(model.placement.layers) == layers,
            )
            error = np.abs(np.stack(list(pool.map(logits, [model] * 8, range(8)))) - expected).max()
            yield f"{name}: 8 contexts from 4 threads are within {error:.4f} of the CPU", error < TOLERANCE


def against(baseline: Callable[[], int], ours: Callable[[], int], rounds: int) -> tuple[float, float]:
    """Our tokens a second, and their ratio to the baseline's. The first round only warms up."""
    rates = []
    for work in (baseline, ours) * (rounds + 1):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    ratios = [a / b for a, b in zip(rates[3::2], rates[2::2], strict=True)]
    return statistics.median(rates[3::2]), statistics.median(ratios)


def speeds(path: Path, rounds: int, streams: list[int], steps: int) -> Iterator[str]:
    setup = Setup(str(path), "", "", threads=min(8, os.cpu_count() or 1))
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
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-gpu", action="store_true", help="try this script out on two workers")
    arguments = parser.parse_args()

    gpus = [device for device in llamapy.devices() if device.kind in ("gpu", "igpu")]
    if not gpus and not arguments.no_gpu:
        sys.exit("this engine sees no GPU; docs/devices.md says how to build for one")
    with ExitStack() as stack:
        gpus += [start_worker(stack) for _ in range(2 - len(gpus))]
        print(
            f"llama.cpp {llamapy.engine().version}", *(f"{d.name}: {d.description}" for d in gpus), sep="\n"
        )
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
        tiny_models.write(path, width=WIDTH, layers=LAYERS, n_ctx=N_CTX, filler=N_VOCAB)
        results = []
        for line, passed in placements(path, gpus[0].name, gpus[1].name):
            print("ok    " if passed else "FAILED", line, flush=True)
            results.append(passed)
        if arguments.shape:
            path = shaped_models.write(path.with_name("shaped.gguf"), arguments.shape)
        for line in speeds(arguments.model or path, arguments.rounds, arguments.streams, arguments.steps):
            print(line, flush=True)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
