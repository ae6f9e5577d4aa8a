"""What is compared with what, and the targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .workload import COLUMNS, MIXED

BARE, OURS, RELEASE = "bare loop", "llamapy", "last release"
BARE_OPENMP = "bare loop, OpenMP"
PEER, SERVER = "llama-cpp-python", "xllamacpp"
_PEER_FLASH = f"{PEER}, flash attention"
_WITHOUT = "llamapy, without it"
_ONE_CALL = "llamapy, in one call"
_IN_PROCESS, _APART = "llamapy, in process", "each choice apart"
_AGAIN, _PEER_AGAIN = f"{OURS}, second question", f"{PEER}, second question"
ON_WORKERS, _SPLIT, _TWO_PROCESSES = "on workers", "one copy, split by layer", "a process for each"
_ONE_QUESTION, _NEW_QUESTIONS = "one question", "8 that are new to the context"
_NO_LOSS = 0.97  # two runs of the same code differ by about this much


class Case(NamedTuple):
    """The first of `regulars` is the baseline. The bare loop counts at its better speed on the two engines.

    `targets` are llamapy's least speed against each contender.
    `guests` play one round of each set. A contender is a process that runs the case's own method, unless
    `variants` names another process and method for it. `floors` are other contenders' least speeds against
    the baseline.
    """

    title: str
    unit: str
    sets: int
    rounds: int  # in each set
    regulars: tuple[str, ...]
    guests: tuple[str, ...] = ()
    targets: Mapping[str, float] = {}
    variants: Mapping[str, tuple[str, str]] = {}
    floors: Mapping[str, float] = {}


def _against_bare(title: str, sets: int, rounds: int, target: float | None, *guests: str) -> Case:
    targets = ({BARE: target} if target else {}) | {RELEASE: _NO_LOSS}
    return Case(title, "tokens/s", sets, rounds, (BARE, BARE_OPENMP, OURS, RELEASE), guests, targets)


def _in_company(title: str, task: str, target: float) -> Case:
    """Make a case that runs beside other work.

    The bare loop is alone in a clean process, and the others are not.
    """
    variants = dict.fromkeys([BARE, BARE_OPENMP], "long") | dict.fromkeys([OURS, RELEASE], task)
    plays = {name: (name, method) for name, method in variants.items()}
    return Case(title, "tokens/s", 3, 3, tuple(plays), (), {BARE: target, RELEASE: _NO_LOSS}, plays)


def _survey(model: str, streams: int, steps: int, sets: int, rounds: int) -> Case:
    """Make a case with a contender for each option. The last is also played against the release."""
    task = f"survey {model} {streams} {steps}"
    columns = [*COLUMNS, MIXED] if streams > 1 else [*COLUMNS]
    light = ("default", "stop", "penalty")
    floors = {name: 0.95 if model == "model" else 0.92 if name in light else 0.75 for name in columns}
    if (model, streams) == ("toy", 1):
        floors |= {"default": 0.93, "schema": 0.88}
    variants = {name: (name, task) for name in (BARE, BARE_OPENMP)}
    variants |= {name: (OURS, f"{task} {name}") for name in columns}
    variants |= {name: (name, f"{task} {columns[-1]}") for name in (OURS, RELEASE)}
    title = f"Options, {streams} at once, {'SmolLM2' if model == 'model' else 'toy shape'}"
    return Case(title, "tokens/s", sets, rounds, tuple(variants), (), {RELEASE: _NO_LOSS}, variants, floors)


def _draft(title: str, task: str, drafter: str, target: float | None, sets: int = 4, rounds: int = 3) -> Case:
    variants = {name: (name, f"draft {task}") for name in (BARE, BARE_OPENMP)}
    variants |= {name: (name, f"draft {task} {drafter}") for name in (OURS, RELEASE)}
    variants[_WITHOUT] = OURS, f"draft {task} none"
    targets = ({BARE: target} if target else {}) | {RELEASE: _NO_LOSS}
    return Case(title, "tokens/s", sets, rounds, tuple(variants), (), targets, variants)


def _with_and_without(
    title: str,
    unit: str,
    without: str,
    task: str,
    target: float | None = None,
    rounds: int = 5,
    sets: int = 1,
) -> Case:
    variants = {_WITHOUT: (OURS, without), OURS: (OURS, task)}
    targets = {_WITHOUT: target} if target else {}
    return Case(title, unit, sets, rounds, tuple(variants), (), targets, variants)


def _ported(title: str, n_threads: int, target: float) -> Case:
    variants = {name: (name, f"ported {n_threads}") for name in (PEER, OURS)}
    return Case(
        f"A program for llama-cpp-python, {title}",
        "tokens/s",
        4,
        3,
        tuple(variants),
        (),
        {PEER: target},
        variants,
    )


CASES = {
    "generate": _against_bare("One stream", 8, 6, 0.98, PEER, SERVER),
    "turns": _against_bare("Two contexts in turn", 4, 4, None),
    "prompt": _against_bare("Prompt of 512 tokens", 5, 3, 0.98, PEER, SERVER),
    "threads": _against_bare("8 streams from threads", 5, 4, 0.95, PEER, SERVER),
    "tasks": _against_bare("8 streams from asyncio", 5, 3, 0.95),
    "schema": _against_bare("Five-field schema", 4, 2, 1.3, PEER),
    "shared": Case("16 requests, one 1,000-token system prompt", "s", 1, 2, (PEER, OURS, RELEASE), (SERVER,)),
    "embed": Case(
        "256 sentences, MiniLM",
        "texts/s",
        4,
        3,
        (PEER, OURS, RELEASE, _PEER_FLASH),
        targets={PEER: 2.5, _PEER_FLASH: 1, RELEASE: _NO_LOSS},
        variants={_PEER_FLASH: (PEER, "embed_flash")},
    ),
    "embed_threads": Case(
        "The same sentences, one at a time from 8 threads",
        "texts/s",
        4,
        3,
        (_ONE_CALL, OURS, RELEASE),
        targets={_ONE_CALL: 0.8},
        variants={_ONE_CALL: (OURS, "embed")},
    ),
    "see": Case(
        "The first token after an image, SmolVLM",
        "s",
        2,
        2,
        (BARE, OURS, _AGAIN),
        (PEER, _PEER_AGAIN),
        {BARE: round(1 / 1.05, 3)},
        {_AGAIN: (OURS, "see_again"), _PEER_AGAIN: (PEER, "see_again")},
        {_AGAIN: 10},
    ),
    "served": Case(
        "8 streaming clients of a server",
        "tokens/s",
        5,
        4,
        (_IN_PROCESS, OURS),
        (PEER, SERVER),
        {_IN_PROCESS: 0.95, PEER: 1.8},
        {_IN_PROCESS: (OURS, "in_process")},
    ),
    "replicas": Case(
        "16 streams on two workers, replicas=2",
        "tokens/s",
        3,
        3,
        (_SPLIT, OURS, _TWO_PROCESSES),
        targets={_SPLIT: 1.6, _TWO_PROCESSES: 0.95},
        variants={
            _SPLIT: (ON_WORKERS, "streams split"),
            OURS: (ON_WORKERS, "streams replicas"),
            _TWO_PROCESSES: (ON_WORKERS, "two_processes"),
        },
    ),
    "ported_1": _ported("one thread", 1, 1),
    "ported_8": _ported("8 threads", 8, 1.8),
    "choices": Case(
        "lm_eval, four choices after 500 tokens",
        "prompts/s",
        1,
        4,
        (_APART, OURS),
        targets={_APART: 2.5},
        variants={_APART: (OURS, "choices apart"), OURS: (OURS, "choices shared")},
    ),
    "decide": Case(
        "Questions about an input of 1,000 tokens",
        "s",
        3,
        2,
        (_ONE_QUESTION, OURS, _NEW_QUESTIONS),
        targets={_ONE_QUESTION: 0.5},
        variants={
            _ONE_QUESTION: (OURS, "decide 1 known"),
            OURS: (OURS, "decide 8 known"),
            _NEW_QUESTIONS: (OURS, "decide 8 new"),
        },
        floors={_NEW_QUESTIONS: 0.5},
    ),
    "toy_1": _survey("toy", 1, 128, 5, 7),
    "toy_8": _survey("toy", 8, 128, 5, 4),
    "options_1": _survey("model", 1, 32, 5, 4),
    "options_8": _survey("model", 8, 32, 4, 2),
    "passage": _draft("A passage with small changes", "model passage 1", "auto", 1.8),
    "code": _draft("A code edit", "model code 1", "auto", 1.5),
    "prose": _draft("Free prose", "model prose 1", "auto", 0.98, sets=5),
    "prose_8": _draft("8 streams of prose", "model prose 8", "auto", 0.97, sets=3, rounds=2),
    "mtp": _with_and_without("MTP, a generated hybrid model", "tokens/s", "mtp none", "mtp mtp"),
    "tools": _with_and_without("Toy shape, 20 tools on offer", "tokens/s", "offer 0", "offer 20", 0.97, 41),
    "openmp": _in_company("One stream, beside a used OpenMP team", "beside_openmp", 0.97),
    "processes": _in_company("Two processes on the same cores, summed", "two_processes", 0.8),
    "draft_passage": _draft("135M drafts for 360M, the passage", "large_model passage 1", "model", None, 1),
    "draft_prose": _draft("135M drafts for 360M, free prose", "large_model prose 1", "model", None, 1),
    "cache_ram": _with_and_without(
        "cache_ram, 32 conversations", "turns/s", "revisit 0", f"revisit {2**30}", 10
    ),
    "step": _with_and_without(
        "A prompt of 2,048 tokens in short steps",
        "tokens/s",
        "long_prompt 512",
        "long_prompt 0",
        0.97,
        7,
        sets=3,
    ),
    "attention": _with_and_without(
        "llamapy's attention, a reply 4,000 tokens deep", "tokens/s", "deep on", "deep auto", 1
    ),
    "layout": _with_and_without(
        "The load's layout, 8 long prompts, no flash attention",
        "tokens/s",
        "unflashed shared",
        "unflashed any",
        1,
        2,
    ),
    "kv_unified": _with_and_without(
        "A cache for each of 8 long prompts", "tokens/s", "long_prompts shared", "long_prompts each"
    ),
    "grow": _with_and_without("Growing to 8,192 tokens", "tokens/s", "fill fixed", "fill growing", 0.97, 2),
    "restart": _with_and_without(
        "cache_dir, a chat of 4,000 tokens", "s", "restart none", "restart disk", 20, 2
    ),
    "idle": _with_and_without("7 idle conversations", "tokens/s", "among_idle 0", "among_idle 7", 0.9),
}
