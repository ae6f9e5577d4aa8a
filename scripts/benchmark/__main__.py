"""Runs each case in interleaved rounds, each contender in its own process, and reports medians."""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

import gguf
from generated import mtp_models, shaped_models

import llamapy

from . import chart
from . import workload as work
from .cases import BARE, BARE_OPENMP, CASES, ON_WORKERS, OURS, PEER, RELEASE, SERVER
from .real_work import report as real_work
from .real_work.plays import PLAYS
from .real_work.servers import contenders

_SETTLE = 0.05  # seconds, for the last contender's compute threads to stop spinning

Timed = tuple[Any, float]  # a result, and its seconds
Results = dict[str, dict[tuple[int, int], Timed]]  # by contender, and by set and round


class Process:
    def __init__(self, python: str, module: str, setup: work.Setup) -> None:
        self._command = [python, "-m", f"benchmark.{module}", json.dumps(asdict(setup))]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - lives as long as the process
        self._process: Any = None

    def _start(self) -> None:
        pipe, folder = subprocess.PIPE, Path(__file__).parent  # where no checkout shadows the release
        self._process = subprocess.Popen(
            self._command,
            stdin=pipe,
            stdout=pipe,
            stderr=self._log,
            text=True,
            cwd=folder.parent,
            start_new_session=True,
        )
        self._process.stdout.readline()  # it has loaded its model

    def ask(self, case: str) -> Timed:
        if self._process is None:
            self._start()
        time.sleep(_SETTLE)
        print(case, file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self._process.args[2]} failed:\n{self._log.read()[-3000:]}")
        result, seconds = json.loads(line)
        return result, seconds

    def stop(self) -> None:
        if self._process:
            os.killpg(self._process.pid, signal.SIGKILL)  # with any server that it has started
            self._process.wait()
            self._process = None


def measure(name: str, processes: dict[str, Process], sets: int) -> Results:
    """Time the contenders in rounds.

    Round 0 of a set only warms up. The order turns, so that drift favours nobody.
    """
    case = CASES[name]
    everyone = case.regulars + case.guests
    plays = {contender: case.variants.get(contender, (contender, name)) for contender in everyone}
    results: Results = {contender: {} for contender in everyone}
    for number in range(sets):
        # Two processes of the same code can differ by 5% for as long as they live.
        for process in {plays[contender][0] for contender in case.regulars}:
            processes[process].stop()
        for turn in range(case.rounds + 1):
            playing = everyone if turn == case.rounds or number == turn == 0 else case.regulars
            for contender in playing[:: -1 if (number + turn) % 2 else 1]:
                process, task = plays[contender]
                timed = processes[process].ask(task)
                if turn:
                    results[contender][number, turn] = timed
    return results


def summary(ratios: list[float]) -> str:
    """Return the median, and about its 95% confidence interval, from the ranks alone."""
    ranked = sorted(ratios)
    outside = max(0, round(len(ranked) / 2 - len(ranked) ** 0.5) - 1)
    return f"{median(ranked):6.3f} ({ranked[outside]:.3f} to {ranked[-1 - outside]:.3f})"


def report(name: str, results: Results, missed: list[str]) -> dict[str, float]:
    case = CASES[name]
    speeds = {
        contender: {turn: (1 if case.unit == "s" else n) / seconds for turn, (n, seconds) in rows.items()}
        for contender, rows in results.items()
    }

    def ratios(contender: str, baseline: str) -> list[float]:
        """Return the median of each set's ratios."""
        by_set = defaultdict(list)
        for (number, turn), speed in speeds[contender].items():
            if (number, turn) in speeds[baseline]:  # a guest plays only some
                by_set[number].append(speed / speeds[baseline][number, turn])
        return [median(rounds) for rounds in by_set.values()]

    def ratio(contender: str, baseline: str) -> float:
        return median(ratios(contender, baseline))

    if BARE_OPENMP in results:
        openmp = ratio(BARE_OPENMP, BARE)
        print(
            f"\nThe bare loop runs at {openmp:.3f} with OpenMP, and the better engine is the baseline", end=""
        )
        if openmp > 1:
            results[BARE], speeds[BARE] = results[BARE_OPENMP], speeds[BARE_OPENMP]
        del results[BARE_OPENMP]

    print(f"\n{case.title}")
    for contender, rows in results.items():
        seconds, (count, _) = median(seconds for _, seconds in rows.values()), rows[max(rows)]
        figure = seconds if case.unit == "s" else median(speeds[contender].values())
        line = f"  {contender:34}{figure:8.2f} {case.unit:10}{summary(ratios(contender, case.regulars[0]))}"
        if name == "schema" and contender != BARE:
            each, tokens = 1000 * seconds / work.OBJECTS, count / work.OBJECTS
            line += f"  {each:.0f} ms and {tokens:.0f} tokens per object"
        if name == "shared" and contender == OURS:
            line += f"  {count:,} prompt tokens evaluated"
        print(line)
    for baseline, target in case.targets.items():
        line = f"{summary(ratios(OURS, baseline)).strip()} of {baseline}; target {target}"
        check(line, ratio(OURS, baseline) >= target, missed)
    for contender, floor in case.floors.items():
        if ratio(contender, case.regulars[0]) < floor:
            check(f"{contender}; target {floor}", False, missed)
    return {
        contender: ratio(contender, case.regulars[0])
        for contender in results
        if contender in (OURS, PEER, SERVER)
    }


def check(line: str, met: bool, missed: list[str]) -> None:
    print(f"  {'met' if met else 'MISSED'}: {line}", flush=True)
    missed += [] if met else [line]


def run(arguments: argparse.Namespace, setup: work.Setup, processes: dict[str, Process]) -> list[str]:
    missed: list[str] = []
    servers = contenders(setup.model, setup.threads, arguments.peer, arguments.xllamacpp)
    for name in [each for each in PLAYS if each in arguments.cases]:
        for line, is_met in real_work.report(
            name, real_work.measure(name, setup.model, servers, arguments.sets)
        ):
            check(line, is_met, missed)
    if "memory" in arguments.cases:  # first, while the heaps hold nothing that they could reuse
        ours, peers = (processes[contender].ask("memory")[0] for contender in (OURS, PEER))
        print(f"\nA further context with n_ctx=512, Q4_0\n  {OURS} {ours:.1f} MiB, {PEER} {peers:.1f} MiB")
        check(f"{ours:.1f} MiB; target under 20", ours < 20, missed)
    ratios: dict[str, dict[str, float]] = {}
    for name, case in CASES.items():
        if name in arguments.cases:
            found = report(name, measure(name, processes, arguments.sets or case.sets), missed)
            ratios |= {case.title: found} if RELEASE in case.regulars and BARE in case.regulars else {}
            if name == "mtp":
                print(
                    f"  {processes[OURS].ask('mtp_accuracy')[0]:.0%} of the drafts began with the right token"
                )
            if name == "decide":
                early, late = processes[OURS].ask("rows_memory")[0]
                line = f"decide_many adds {late - early:.1f} MiB from row 512 to row 5,120; target under 8"
                check(line, late - early < 8, missed)
            if name == "replicas":
                one, two = (processes[ON_WORKERS].ask(f"reused {each}")[0] for each in ("split", "replicas"))
                check(
                    f"second turns reuse {two:,} tokens; target {one:,}, as on one copy", two >= one, missed
                )
            for contender in (OURS, PEER, SERVER) if name == "served" else ():
                print(f"  {contender}: {processes[contender].ask('first_token')[0]:.2f} s to the first token")
    if "overhead" in arguments.cases:
        early, late = processes[OURS].ask("overhead")[0]
        print(f"\nPython's time per token\n  {early:.0f} us from token 10, {late:.0f} us up to token 2,000")
        check(f"{late / early:.2f} times as long; target under 1.5", late < 1.5 * early, missed)
    if "crowded" in arguments.cases:
        ours, before = (processes[contender].ask("crowded")[0] for contender in (OURS, RELEASE))
        print(f"\n{'A short request, seconds to its first token':44}{OURS:>10}{RELEASE:>14}")
        for row in zip(
            ("alone", "beside a long prompt", "beside careless clients"), ours, before, strict=True
        ):
            print("  {:42}{:10.2f}{:14.2f}".format(*row))
        share = ours[1] / before[1]
        check(f"{share:.2f} of the wait beside a step of 512 tokens; target 0.25", share <= 0.25, missed)
    if arguments.chart and ratios:
        arguments.chart.write_text(chart.draw(ratios), "utf-8")
    return missed


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    known = [*PLAYS, *CASES, "memory", "overhead", "crowded"]
    parser.add_argument("--cases", nargs="+", choices=known, default=known)
    parser.add_argument("--sets", type=int, help="of rounds, for every case, in place of its own number")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    parser.add_argument("--peer", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--openmp", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--release", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--xllamacpp", required=True, help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    def path(name: str, quant: str) -> str:
        with llamapy.Model.from_pretrained(name, quant, vocab_only=True, progress=False) as model:
            return str(model.path)

    chat, embedder = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
    setup = work.Setup(path(chat, "q8_0"), path(chat, "q4_0"), path(embedder, "f16"), arguments.threads)
    folder = tempfile.TemporaryDirectory()
    setup = replace(setup, toy=str(shaped_models.write(Path(folder.name, "toy.gguf"), "toy")))
    if any(name.startswith("draft_") for name in arguments.cases):
        setup = replace(setup, large_model=path("HuggingFaceTB/SmolLM2-360M-Instruct", "q8_0"))
    if "mtp" in arguments.cases:
        file, quant = Path(folder.name, "mtp.gguf"), gguf.GGMLQuantizationType.Q8_0
        mtp_models.write(file, width=1536, layers=24, filler=16_000, influence=0.03, quant=quant)
        setup = replace(setup, mtp_model=str(file))
    if "see" in arguments.cases:
        seeing = llamapy.convert("HuggingFaceTB/SmolVLM-256M-Instruct", Path(folder.name, "seeing.gguf"))
        setup = replace(
            setup, seeing_model=str(seeing), projector=str(seeing.with_name("mmproj-seeing.gguf"))
        )
    print(
        f"llama.cpp {llamapy.engine().version}, {llamapy.devices()[-1].description}, {setup.threads} threads"
    )
    processes = {
        BARE: Process(sys.executable, "bare", setup),
        BARE_OPENMP: Process(arguments.openmp, "bare", setup),
        OURS: Process(sys.executable, "ours", setup),
        ON_WORKERS: Process(sys.executable, "on_workers", setup),
        RELEASE: Process(arguments.release, "ours", setup),
        PEER: Process(arguments.peer, "llama_cpp_python", setup),
        SERVER: Process(arguments.xllamacpp, "xllama", setup),
    }
    try:
        return 1 if run(arguments, setup, processes) else 0
    finally:
        for process in processes.values():
            process.stop()
        folder.cleanup()


if __name__ == "__main__":
    sys.exit(main())
