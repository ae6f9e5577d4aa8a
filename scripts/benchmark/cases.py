"""What is compared with what, and the targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

BARE, OURS, RELEASE = "bare loop", "llamapy", "last release"
PEER, SERVER = "llama-cpp-python", "xllamacpp"
_PEER_FLASH = f"{PEER}, flash attention"
_ONE_CALL = "llamapy, in one call"
_NO_LOSS = 0.97  # two runs of the same code differ by about this much


class Case(NamedTuple):
    """The first of `regulars` is the baseline. `targets` are llamapy's least speed against each contender.

    `guests` play one round of each set. A contender is a process that runs the case's own method, unless
    `variants` names another process and method for it.
    """

    title: str
    unit: str
    sets: int
    rounds: int  # in each set
    regulars: tuple[str, ...]
    guests: tuple[str, ...] = ()
    targets: Mapping[str, float] = {}
    variants: Mapping[str, tuple[str, str]] = {}


def _against_bare(title: str, sets: int, rounds: int, target: float | None, *guests: str) -> Case:
    targets = ({BARE: target} if target else {}) | {RELEASE: _NO_LOSS}
    return Case(title, "tokens/s", sets, rounds, (BARE, OURS, RELEASE), guests, targets)


CASES = {
    "generate": _against_bare("One stream", 12, 8, 0.98, PEER, SERVER),
    "stops": _against_bare("One stream, with a stop string", 6, 8, None),
    "turns": _against_bare("Two contexts in turn", 6, 4, None),
    "prompt": _against_bare("Prompt of 512 tokens", 8, 4, 0.98, PEER, SERVER),
    "threads": _against_bare("8 streams from threads", 8, 4, 0.95, PEER, SERVER),
    "tasks": _against_bare("8 streams from asyncio", 6, 4, 0.95),
    "schema": _against_bare("Five-field schema", 4, 2, 1.3, PEER),
    "shared": Case("16 requests, one 1,000-token system prompt", "s", 1, 2, (PEER, OURS, RELEASE), (SERVER,)),
    "embed": Case(
        "256 sentences, MiniLM",
        "texts/s",
        6,
        4,
        (PEER, OURS, RELEASE, _PEER_FLASH),
        targets={PEER: 2.5, _PEER_FLASH: 1, RELEASE: _NO_LOSS},
        variants={_PEER_FLASH: (PEER, "embed_flash")},
    ),
    "embed_threads": Case(
        "The same sentences, one at a time from 8 threads",
        "texts/s",
        6,
        4,
        (_ONE_CALL, OURS, RELEASE),
        targets={_ONE_CALL: 0.8},
        variants={_ONE_CALL: (OURS, "embed")},
    ),
}
