"""The work that every contender is given, and the protocol by which each one's process is driven.

A contender is a class with a method for each case that it takes part in. The method does the work once,
and returns how many tokens or texts it made.
"""

from __future__ import annotations

import itertools
import json
import os
import struct
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

N_CTX = 4096
SHORT_PROMPT = [33, 28, 216, 34, 28, 216, 35, 28]  # "1, 2, 3,", which the model goes on with
REPLY_TOKENS = 32  # many short rounds: a shared machine's speed drifts within seconds
LONG_REPLY_TOKENS = 256
PROMPT_TOKENS = 512
STREAMS, STREAM_TOKENS = 8, 32
REQUESTS, SYSTEM_TOKENS, ANSWER_TOKENS = 16, 1000, 16
OBJECTS = 4
SERVED_TOKENS = 64
CHOICE_PROMPT_TOKENS, CHOICES = 500, [" Paris", " the old harbour", " Buenos Aires", " neither of them"]
CHAT_TOKENS, LONG_TOKENS = 4000, 8192
SIGHT = "What color is this image?"
CONVERSATIONS, CONVERSATION_TOKENS, HELD = 32, 1000, 4

# The survey's options. The schema is of a string, which is kept from ending.
COLUMNS: dict[str, dict[str, Any]] = {
    "default": {},
    "stop": {"stop": "NEVER SAID"},
    "penalty": {"repeat_penalty": 1.1},
    "no-top-k": {"top_k": 0, "top_p": 0.95, "min_p": 0},
    "logprobs": {"logprobs": 5},
    "schema": {"schema": {"type": "string"}, "ignore_eos": False},
}
MIXED = "mixed"  # the streams take those in turn

QUESTION = "Describe a fictional customer as JSON."
SCHEMA = {
    "type": "object",
    "properties": {
        "first_name": {"type": "string", "maxLength": 16},
        "home_city": {"type": "string", "maxLength": 16},
        "age_in_years": {"type": "integer", "minimum": 18, "maximum": 99},
        "membership_level": {"enum": ["bronze", "silver", "gold"]},
        "wants_newsletter": {"type": "boolean"},
    },
    "required": ["first_name", "home_city", "age_in_years", "membership_level", "wants_newsletter"],
}
TOOLS = [{"name": f"tool_{n}", "description": "Files a record.", "parameters": SCHEMA} for n in range(20)]
DECISIONS: dict[str, Any] = {
    "Which team should handle this?": ["billing", "shipping", "technical", "account"],
    "Is the writer angry?": bool,
    "How urgent is it, from 1 to 5?": range(1, 6),
    "What is the sentiment?": ["negative", "neutral", "positive"],
    "Does it ask for a refund?": bool,
    "Which language is it in?": ["English", "French", "German"],
    "Does it hold personal data?": bool,
    "What should happen next?": ["reply by email", "call the customer", "close the ticket"],
}
SENTENCES = [
    " ".join(words) + "."
    for words in itertools.product(
        ["The baker", "A tired nurse", "My neighbour", "The old captain"],
        ["quietly repaired", "has never seen", "wanted to paint", "finally sold"],
        ["the blue bicycle", "a wooden clock", "that enormous piano", "two small boats"],
        ["on Monday", "before the storm came", "near the station", "in spite of everything"],
    )
]

_serial = itertools.count(1000)


def fresh_tokens(count: int) -> list[int]:
    """Return a prompt that no cache has seen the start of."""
    return [next(_serial), *(1000 + 37 * index % 9000 for index in range(count - 1))]


def sharing_requests() -> list[list[int]]:
    system = fresh_tokens(SYSTEM_TOKENS)
    return [system + fresh_tokens(12) for _ in range(REQUESTS)]


def counting_prompts() -> list[str]:
    """Make prompts of 8 tokens.

    Models go on counting after them, and no cache has seen more than their first digits.
    """
    numbers = [next(_serial) % 900 + 100 for _ in range(STREAMS)]
    return [f"{number}, {number + 1}" for number in numbers]


def fresh_picture() -> bytes:
    """Return a BMP file that no cache has seen, which SmolVLM cuts into 5 tiles. The peers have no Pillow."""
    width, height, number = 1024, 256, next(_serial)
    pixels = bytes([number % 64, number // 64 % 64, 255]) * width * height
    return struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, width, height, 1, 24) + pixels


def followed_up(chat: list[Any]) -> list[Any]:
    question = f"{next(_serial) % 10} people ask: is there a circle in it?"
    return [
        *chat,
        {"role": "assistant", "content": [{"type": "text", "text": "Red."}]},
        {"role": "user", "content": [{"type": "text", "text": question}]},
    ]


def resident_mib() -> float:
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@dataclass(frozen=True)
class Setup:
    model: str
    small_model: str
    embedder: str
    threads: int
    toy: str = ""  # a model whose step is as short as a GPU's
    large_model: str = ""
    mtp_model: str = ""
    seeing_model: str = ""
    projector: str = ""


def serve(make: Callable[[Setup], Any]) -> None:
    """Read a method and its arguments from each line of stdin, and answer with its result and seconds."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # engines print
    contender = make(Setup(**json.loads(sys.argv[1])))
    print("ready", file=answers)
    for line in sys.stdin:
        name, *arguments = line.split()
        start = time.perf_counter()
        result = getattr(contender, name)(*arguments)
        print(json.dumps([result, time.perf_counter() - start]), file=answers)
