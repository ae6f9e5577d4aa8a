"""What a question can be about: text, JSON data, content parts or messages."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..._util.options import text
from ..media import parts
from ..messages import as_json

_ROLES = ("system", "developer", "user", "assistant", "tool")


class Subject(NamedTuple):
    """An input. One that has neither `messages` nor content `parts` is `data`: text, or other JSON."""

    data: Any = None
    messages: list[Any] | None = None
    parts: list[Any] | None = None


def subject_of(given: object) -> Subject:
    """Tell what kind an input is. Raises `TypeError` and `ValueError`."""
    if isinstance(given, str):
        return Subject(text("the input", given))
    is_missing = isinstance(given, float) and math.isnan(given)
    if given is None or is_missing or type(given).__name__ in ("NAType", "NaTType"):
        raise TypeError(f"the input is missing: it is {given!r}")
    if hasattr(given, "getpixel"):  # an image from Pillow
        return Subject(parts=[{"type": "image", "image": given}])
    if isinstance(given, list | tuple) and given:
        if all(map(_is_message, given)):
            return Subject(messages=list(given))
        if any(map(parts.is_medium, given)) and all(map(_is_part, given)):
            return Subject(parts=list(given))
    if isinstance(given, bytes | bytearray):
        raise TypeError(
            'the input is bytes; decode it, or give an image as [{"type": "image", "image": ...}]'
        )
    is_row = hasattr(given, "to_dict") and hasattr(given, "index")  # of a data frame
    return Subject(as_json(given.to_dict() if is_row else given, "the input"))  # type: ignore[attr-defined]


def _is_message(item: object) -> bool:
    if not isinstance(item, Mapping) or item.get("role") not in _ROLES:
        return False
    return "tool_calls" in item or isinstance(item.get("content"), str | list | tuple)


def _is_part(item: object) -> bool:
    return isinstance(item, Mapping) and item.get("type") in ("text", *parts.KINDS) and item["type"] in item
