"""Plays each kind of work on each server in turn, and compares llamapy with each round's fastest peer."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from statistics import mean, median
from typing import NamedTuple

import llamapy

from ..cases import OURS
from .plays import PLAYS
from .servers import Contender, serving
from .texts import Texts

_SETS = 3
_OUTRUN = 1.2  # a peer that takes this many times the best one's time, by both measures, plays no more
_TARGETS = {
    "documents": {"total": 1.0, "mean_wait": 1.1},
    "shared_prompt": {"total": 1.0},
    "agent": {"total": 1.0},
    "chat": {"total": 0.95},
}
_MEASURES = {
    "total": "all the work",
    "mean_wait": "the mean first token",
    "worst_wait": "the worst first token",
}


class Times(NamedTuple):
    """Seconds."""

    total: float
    mean_wait: float
    worst_wait: float


Rounds = dict[str, dict[int, Times]]  # by contender and set


def measure(name: str, model: str, everyone: Mapping[str, Contender], sets: int | None) -> Rounds:
    """Play one round in each set, on fresh servers, with that set's texts."""
    rounds: Rounds = defaultdict(dict)
    playing = list(everyone)
    for seed in range(sets or _SETS):
        with llamapy.Model(model, vocab_only=True) as vocabulary:
            play = PLAYS[name](Texts(vocabulary, seed))
        for contender in playing[:: -1 if seed % 2 else 1]:
            with serving(everyone[contender], seed) as client:
                began = time.perf_counter()
                play(client.ask)
                rounds[contender][seed] = Times(
                    time.perf_counter() - began, mean(client.waits), max(client.waits)
                )
        best, peers = _best(rounds, seed), [each for each in playing if each != OURS]
        playing = [OURS, *(each for each in peers if _is_close(rounds[each][seed], best, name))]
    return rounds


def _best(rounds: Rounds, seed: int) -> Times:
    peers = [times[seed] for contender, times in rounds.items() if contender != OURS and seed in times]
    return Times(*map(min, zip(*peers, strict=True)))


def _is_close(times: Times, best: Times, name: str) -> bool:
    return any(getattr(times, measure) < _OUTRUN * getattr(best, measure) for measure in _TARGETS[name])


def report(name: str, rounds: Rounds) -> Iterator[tuple[str, bool]]:
    """Print the medians, and yield each target's line with whether it is met."""
    print(f"\n{PLAYS[name].__doc__}")
    print(f"  {'seconds':34}{'in all':>8}{'first token':>14}{'at worst':>10}{'sets':>6}")
    for contender, times in rounds.items():
        total, wait, worst = map(median, zip(*times.values(), strict=True))
        print(f"  {contender:34}{total:8.1f}{wait:14.2f}{worst:10.2f}{len(times):6}")
    for measure, target in _TARGETS[name].items():
        ratios = [
            getattr(_best(rounds, seed), measure) / getattr(ours, measure)
            for seed, ours in rounds[OURS].items()
        ]
        figure = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        yield (
            f"{_MEASURES[measure]} at {figure} of the fastest peer's speed; target {target}",
            median(ratios) >= target,
        )
