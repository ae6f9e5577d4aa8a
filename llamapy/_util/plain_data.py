"""Messages, tools and schemas as plain JSON data of a bounded size."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NoReturn

from .options import about, text

MAX_DEPTH = 64


def plain(name: str, value: object, limit: int) -> Any:
    """Copy `value`, which may hold `limit` characters and values. Raises `TypeError` and `ValueError`."""
    room = limit

    def copy(item: object, depth: int) -> Any:
        nonlocal room
        room -= len(item) + 1 if isinstance(item, str) else 1
        if room < 0:
            raise ValueError(about(name, "is too large: the limit is {:,} characters", limit))
        if depth > MAX_DEPTH:
            raise ValueError(about(name, "is nested too deeply: the limit is {} levels", MAX_DEPTH))
        if isinstance(item, str):
            return text(f"a string in {name}", item)
        if item is None or isinstance(item, int | float):
            return item
        if isinstance(item, Mapping):
            return {copy(text(f"a key in {name}", k), depth): copy(v, depth + 1) for k, v in item.items()}
        if isinstance(item, list | tuple):
            return [copy(each, depth + 1) for each in item]
        raise TypeError(about(name, "must hold only JSON values, not {}", type(item).__name__))

    return copy(value, 0)


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"{word} is not JSON")


strict_json = json.JSONDecoder(parse_constant=_not_json)
