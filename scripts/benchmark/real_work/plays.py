"""The four kinds of work. Each makes its texts first, and returns a function that plays them."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .texts import Texts

Messages = list[dict[str, str]]
Ask = Callable[[Messages, int], str]  # gets a reply of exactly that many tokens
Play = Callable[[Ask], None]


def _say(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _converse(ask: Ask, messages: Messages, questions: list[str], n_reply: int) -> Messages:
    for question in questions:
        messages = [*messages, _say("user", question)]
        messages.append(_say("assistant", ask(messages, n_reply)))
    return messages


def _all_at_once(user: Callable[[int], object], count: int) -> None:
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(user, range(count)))


def documents(texts: Texts) -> Play:
    """6 users at once, each with its own 1,000 tokens, for two turns."""
    questions = [[f"{texts.prose(1000)}\n\n{texts.question()}", texts.question()] for _ in range(6)]
    return lambda ask: _all_at_once(lambda user: _converse(ask, [], questions[user], 64), len(questions))


def shared(texts: Texts) -> Play:
    """8 users under one system prompt of 2,000 tokens, a second apart, for two turns."""
    system = [_say("system", texts.prose(2000))]
    questions = [[f"{texts.prose(30)}. {texts.question()}", texts.question()] for _ in range(8)]

    def arrive(ask: Ask, user: int) -> None:
        time.sleep(user)
        _converse(ask, system, questions[user], 48)

    return lambda ask: _all_at_once(lambda user: arrive(ask, user), len(questions))


def agent(texts: Texts) -> Play:
    """One conversation that grows to 6,000 tokens by tool results and edits, with short side requests."""
    system = [_say("system", f"You edit Python files. The project's notes follow.\n{texts.prose(550)}")]
    task = "Rewrite the last function with type hints."
    results = [f"Result of read_file:\n{texts.code(500)}\n\n{texts.function()}\n{task}" for _ in range(8)]
    asides = [f"Write a title for this note: {texts.prose(40)}" for _ in range(4)]

    def play(ask: Ask) -> None:
        messages = system
        for number, aside in enumerate(asides):
            messages = _converse(ask, messages, results[2 * number : 2 * number + 2], 80)
            ask([_say("user", aside)], 12)

    return play


def chat(texts: Texts) -> Play:
    """One user for ten turns, to 4,096 tokens, most of them generated."""
    questions = [texts.question() for _ in range(10)]

    def play(ask: Ask) -> None:
        _converse(ask, [], questions, 376)

    return play


PLAYS = {"documents": documents, "shared_prompt": shared, "agent": agent, "chat": chat}
