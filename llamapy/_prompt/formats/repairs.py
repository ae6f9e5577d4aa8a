"""Changes to a conversation that its template would refuse, or would drop a part of.

What a template takes is found by trying: a skeleton of the conversation is rendered, with a number for each
text. The fewest repairs with which every number comes out are then made to the conversation itself.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

from ..messages import Messages, calls_of, joined, reasoning_of, short_id, with_reasoning

Repair = Callable[[Messages], Messages]

_FILLER = "..."  # the text of a turn that is added only to keep the roles in their order


def developer_as_system(messages: Messages) -> Messages:
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]


def _is_short(call_id: str) -> bool:
    return re.fullmatch("[a-zA-Z0-9]{9}", call_id) is not None


def _short_ids(messages: Messages) -> Messages:
    return with_ids(messages, lambda call, _: call["id"] if _is_short(call["id"]) else short_id(call["id"]))


def with_ids(messages: Messages, id_for: Callable[[dict[str, Any], int], str]) -> Messages:
    """Give calls and their results new ids. `id_for` takes a call, and its number in the conversation."""
    found, ids, count = [], {}, 0
    for message in messages:
        if calls := calls_of(message):
            ids = {call["id"]: id_for(call, number) for number, call in enumerate(calls, count)}
            count += len(calls)
            message = message | {"tool_calls": [call | {"id": ids[call["id"]]} for call in calls]}
        elif message.get("tool_call_id") in ids:
            message = message | {"tool_call_id": ids[message["tool_call_id"]]}
        found.append(message)
    return found


def _one_call_each(messages: Messages) -> Messages:
    """Split a message that has several calls.

    Each further call goes in a message of its own, just before its result.
    """
    found: Messages = []
    waiting: dict[str, dict[str, Any]] = {}

    def add_calls(calls: Iterable[dict[str, Any]]) -> None:
        found.extend({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls)

    for index, message in enumerate(messages):
        if message["role"] != "tool":
            add_calls(waiting.values())
            waiting = {call["id"]: call for call in calls_of(message)}
        elif message.get("tool_call_id") in waiting:
            add_calls([waiting.pop(message["tool_call_id"])])
        if calls_of(message):
            answered = messages[index + 1].get("tool_call_id") if index + 1 < len(messages) else None
            message = message | {
                "tool_calls": [waiting.pop(answered if answered in waiting else next(iter(waiting)))]
            }
        found.append(message)
    add_calls(waiting.values())
    return found


def _text_into_reasoning(messages: Messages) -> Messages:
    return [
        with_reasoning(each, joined(reasoning_of(each), each["content"])) | {"content": ""}
        if calls_of(each) and each["content"]
        else each
        for each in messages
    ]


def _n_leading(messages: Messages) -> int:
    roles = (message["role"] for message in messages)
    return next(
        (index for index, role in enumerate(roles) if role not in ("system", "developer")), len(messages)
    )


def _one_system(messages: Messages) -> Messages:
    count = _n_leading(messages)
    if count < 2:
        return messages
    return [
        messages[0] | {"content": joined(*(each["content"] for each in messages[:count]))},
        *messages[count:],
    ]


def _as_user(messages: Messages) -> Messages:
    return [each | {"role": "user"} if each["role"] in ("system", "developer") else each for each in messages]


def _late_system_as_user(messages: Messages) -> Messages:
    """Turn a later system message into a user's.

    Moving it to the start would lose its meaning and the cache.
    """
    count = _n_leading(messages)
    return messages[:count] + _as_user(messages[count:])


def _results_as_user(messages: Messages) -> Messages:
    return [
        {"role": "user", "content": each["content"]} if each["role"] == "tool" else each for each in messages
    ]


def _user_first(messages: Messages) -> Messages:
    count = _n_leading(messages)
    if count < len(messages) and messages[count]["role"] == "user":
        return messages
    return [*messages[:count], {"role": "user", "content": _FILLER}, *messages[count:]]


def _merged(messages: Messages) -> Messages:
    runs: list[Messages] = []
    for message in messages:
        last = runs[-1][-1] if runs else None
        if last and last["role"] == message["role"] != "tool" and not calls_of(last):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        run[-1] | {"content": joined(*(each["content"] for each in run))} if run[1:] else run[0]
        for run in runs
    ]


def _assistant_after_results(messages: Messages) -> Messages:
    found = messages[:1]
    for before, message in pairwise(messages):
        if before["role"] == "tool" and message["role"] == "user":
            found.append({"role": "assistant", "content": _FILLER})
        found.append(message)
    return found


def _no_empty_turns(messages: Messages) -> Messages:
    return [each if each["content"] or calls_of(each) else each | {"content": _FILLER} for each in messages]


# In the order in which they are made. Of two that would do, the earlier is chosen.
_REPAIRS: tuple[Repair, ...] = (
    developer_as_system,
    _short_ids,
    _one_call_each,
    _text_into_reasoning,
    _one_system,
    _late_system_as_user,
    _user_first,
    _as_user,
    _results_as_user,
    _merged,
    _assistant_after_results,
    _no_empty_turns,
)


class Plan(NamedTuple):
    """The repairs that a conversation needs.

    `dropped` are the roles of the messages that are left out even so.
    """

    repairs: tuple[Repair, ...]
    dropped: frozenset[str]


def repaired(messages: Messages, repairs: Iterable[Repair]) -> Messages:
    for repair in repairs:
        messages = repair(messages)
    return messages


def signature(messages: Messages) -> Hashable:
    """Make a cache key. Conversations in which the same kinds of message meet need the same repairs."""

    def kind(message: dict[str, Any]) -> Hashable:
        calls = calls_of(message)
        has_short_ids = all(_is_short(call["id"]) for call in calls)
        parts = bool(message["content"]), bool(reasoning_of(message)), min(len(calls), 2)
        return message["role"], parts, has_short_ids

    return frozenset(pairwise([None, *map(kind, messages), None]))


def plan(messages: Messages, render: Callable[[Messages], str | None]) -> Plan:
    """Find the fewest repairs with which every message comes out. `render` returns None on a refusal."""
    skeleton, roles = _skeleton(messages)

    def lost(repairs: Iterable[Repair]) -> set[str] | None:
        rendered = render(repaired(skeleton, repairs))
        return None if rendered is None else roles.keys() - set(re.findall(r"7391\d{7}1937", rendered))

    def cost(numbers: set[str] | None) -> int:
        return len(roles) + 1 if numbers is None else len(numbers)

    chosen: list[Repair] = []
    missing = lost(chosen)
    if cost(missing):
        # Some repairs make way for others, so all are made, and then each is left out in turn.
        trial, best = list(_REPAIRS), lost(_REPAIRS)
        for repair in reversed(_REPAIRS):
            without = [each for each in trial if each is not repair]
            if cost(found := lost(without)) <= cost(best):
                trial, best = without, found
        if cost(best) < cost(missing):
            chosen, missing = trial, best
    return Plan(tuple(chosen), frozenset(roles[number] for number in missing or ()))


def _skeleton(messages: Messages) -> tuple[Messages, dict[str, str]]:
    """Return the conversation with numbers for its texts, and the role of each number that must come out."""
    roles: dict[str, str] = {}

    def number(role: str) -> str:
        roles[found := f"7391{len(roles):07}1937"] = role
        return found

    skeleton = []
    for message in messages:
        role, calls = message["role"], calls_of(message)
        bone = with_reasoning(message, "why") if reasoning_of(message) else dict(message)
        if calls:  # the text beside a call is the template's to keep or leave, as reasoning is
            functions = [call["function"] | {"arguments": {"key": number(role)}} for call in calls]
            bone["tool_calls"] = [
                call | {"function": each} for call, each in zip(calls, functions, strict=True)
            ]
        bone["content"] = message["content"] and ("text" if calls else number(role))
        skeleton.append(bone)
    return skeleton, roles
