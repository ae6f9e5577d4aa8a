"""Messages as users and their frameworks write them, checked and brought to one form."""

from __future__ import annotations

import hashlib
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from .._safe.spans import Medium
from .._util.plain_data import plain, strict_json
from .media import parts
from .sandbox import MAX_OUTPUT

Message = Mapping[str, Any]
Messages = list[dict[str, Any]]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates disagree on the name


def conversation(messages: Iterable[Message], media: list[Medium]) -> Messages:
    """Check OpenAI-style messages, and copy them. Raises `TypeError` and `ValueError`.

    Each then has content, each call an id and a `function`, and each result the id and name of its call.
    Images and sounds are added to `media`, and their parts become text that holds a slot.
    """
    slots: dict[tuple[int, int], str] = {}
    texts = [_without_media(message, index, media, slots) for index, message in enumerate(messages)]
    given: list[Any] = plain("the conversation", texts, MAX_OUTPUT)
    for (index, number), slot in slots.items():
        given[index]["content"][number]["text"] = slot
    if not given:
        raise ValueError("the conversation is empty")
    found = [_message(message, f"message {index}") for index, message in enumerate(given)]
    _pair_results(found)
    return found


def calls_of(message: Message) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = message.get("tool_calls", [])
    return calls


def reasoning_of(message: Message) -> str:
    return str(message.get(REASONING_KEYS[0], ""))


def with_reasoning(message: Message, reasoning: str) -> dict[str, Any]:
    return {**message, **dict.fromkeys(REASONING_KEYS, reasoning)}


def text_of(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def joined(*contents: str | list[dict[str, Any]]) -> str:
    """Join several contents as the paragraphs of one."""
    return "\n\n".join(filter(None, map(text_of, contents)))


def short_id(seed: object) -> str:
    """Make an id of nine letters and digits, which every template accepts.

    It is the same on each turn, for the cache's sake.
    """
    return hashlib.sha256(str(seed).encode()).hexdigest()[:9]


def _without_media(message: Any, index: int, media: list[Medium], slots: dict[tuple[int, int], str]) -> Any:
    content = message.get("content") if isinstance(message, Mapping) else None
    if content is not None and message.get("role") == "tool" and not _is_typed_parts(content):
        return {**message, "content": as_json(content, f"the content of message {index}")}
    if not isinstance(content, list | tuple):
        return message
    for number, part in enumerate(content):
        if parts.is_medium(part):
            slots[index, number] = parts.take(part, f"message {index}", media)
    blank = {"type": "text", "text": ""}
    return {**message, "content": [blank if parts.is_medium(part) else part for part in content]}


def as_json(value: object, name: str) -> Any:
    """Turn a value, such as a date or a pydantic model, into JSON data."""
    with suppress(TypeError):
        return plain(name, value, MAX_OUTPUT)
    import pydantic_core

    try:
        return pydantic_core.to_jsonable_python(
            value, fallback=lambda other: other.tolist()
        )  # as numpy's have
    except (ValueError, AttributeError):
        hint = "; await it first" if inspect.isawaitable(value) else ""
        raise TypeError(f"{name} cannot be written as JSON: it is a {type(value).__name__}{hint}") from None


def _message(given: Any, name: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise TypeError(f"{name} must be a dict with a role and content, not {type(given).__name__}")
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str) or not re.fullmatch(r"[\w-]+", message["role"]):
        raise ValueError(f"{name} needs a role such as 'user', not {message.get('role')!r}")
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise TypeError(f"the tool_calls of {name} must be a list of dicts")
    reasoning = next((message[key] for key in REASONING_KEYS if key in message), None)
    if "content" not in given and not calls and reasoning is None:
        raise ValueError(f"{name} has no content")
    message["content"] = _content(message.get("content", ""), message["role"], name)
    if calls:
        message["tool_calls"] = [_call(call, name) for call in calls]
    return message if reasoning is None else dict.fromkeys(REASONING_KEYS, reasoning) | message


def _content(content: Any, role: str, name: str) -> Any:
    is_list = isinstance(content, list)
    has_parts = is_list and all(isinstance(part, dict) and "text" in part for part in content)
    if role == "tool" and not isinstance(content, str) and not _is_typed_parts(content):
        return json.dumps(content, ensure_ascii=False)
    if is_list and not (has_parts and all(isinstance(part["text"], str) for part in content)):
        raise ValueError(f"{name} has a part that is not text, an image or audio")
    if not is_list and not isinstance(content, str):
        raise TypeError(
            f"the content of {name} must be a string or a list of parts, not {type(content).__name__}"
        )
    return content


def _is_typed_parts(content: Any) -> bool:
    """Tell whether a list holds content parts.

    A tool's result can be any list, so only the types of content parts tell that it is those.
    """
    kinds = ("text", *parts.KINDS)
    return (
        isinstance(content, list | tuple)
        and bool(content)
        and all(
            isinstance(part, Mapping) and part.get("type") in kinds and part["type"] in part
            for part in content
        )
    )


def _call(call: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(call.get("function"), dict):
        call = {"id": call.pop("id", None), "type": "function", "function": call}
        call["function"].pop("type", None)
    function = call["function"]
    if not isinstance(function.get("name"), str):
        raise ValueError(f"{name} has a tool call with no name")
    arguments = function.get("arguments")
    if isinstance(arguments, str) and arguments.strip():
        with suppress(ValueError, RecursionError):  # OpenAI's are JSON text, and templates want the value
            arguments = plain(name, strict_json.decode(arguments), MAX_OUTPUT)
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        arguments = {}
    # A model can write arguments that are no object. Its history must render all the same.
    function["arguments"] = arguments if isinstance(arguments, dict) else {"arguments": arguments}
    call.setdefault("type", "function")
    return call


def _pair_results(messages: Messages) -> None:
    unanswered: dict[str, dict[str, Any]] = {}
    for index, message in enumerate(messages):
        if calls_of(message):
            for number, call in enumerate(calls_of(message)):
                call["id"] = str(call.get("id") or short_id((index, number)))
            unanswered = {call["id"]: call for call in calls_of(message)}
        elif message["role"] == "tool" and unanswered:
            named = (
                key for key, call in unanswered.items() if call["function"]["name"] == message.get("name")
            )
            key = str(message.get("tool_call_id") or next(named, None) or next(iter(unanswered)))
            message["tool_call_id"] = key
            if key in unanswered:
                message.setdefault("name", unanswered.pop(key)["function"]["name"])
