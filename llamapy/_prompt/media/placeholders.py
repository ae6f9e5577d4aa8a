"""Lets a template place media in its own way, where it has one.

Such a template writes some markers for a part of type "image", and may space or order the parts too. Those
markers are learned, and then give way to the part's slot. Any other template gets the slot as text.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..._util.errors import TemplateError
from ..formats import probes
from .parts import SLOT

if TYPE_CHECKING:
    from ..messages import Messages
    from ..template import Pieces

Placeholders = Mapping[str, tuple[str, ...]]  # by the kind of medium


def learn(render: Callable[[Messages], Pieces | None]) -> Placeholders:
    def markers(*parts: dict[str, str]) -> list[str]:
        content = [*parts, {"type": "text", "text": probes.USER}]
        return [marker for _, marker in render([{"role": "user", "content": content}]) or () if marker]

    without, found = markers(), {}
    for kind in ("image", "audio"):
        given = markers({"type": kind})
        n_more = len(given) - len(without)
        starts = (n for n in range(len(without) + 1) if given[:n] + given[n + n_more :] == without)
        if n_more > 0 and (start := next(starts, None)) is not None:
            found[kind] = tuple(given[start : start + n_more])
    return found


def has_slots(messages: Messages) -> bool:
    return any(SLOT.search(text) for message in messages for text in _texts(message))


def rendered(messages: Messages, known: Placeholders, render: Callable[[Messages], Pieces]) -> Pieces:
    """Render messages that have media. Raises `TemplateError` if a medium does not come out."""
    wanted = {slot[0] for message in messages for text in _texts(message) for slot in SLOT.finditer(text)}
    slots: list[tuple[str, str]] = []
    typed = [_with_typed_parts(each, known, slots) if each["role"] == "user" else each for each in messages]
    if slots:
        with suppress(TemplateError):
            pieces = _with_slots(render(typed), known, slots)
            if _slots_in(pieces) == wanted:
                return pieces
    pieces = render(messages)
    if _slots_in(pieces) != wanted:
        raise TemplateError("the chat template leaves out an image or a sound, or a message that has one")
    return pieces


def _texts(message: dict[str, Any]) -> list[str]:
    content = message["content"] or ""
    return [content] if isinstance(content, str) else [part.get("text", "") for part in content]


def _slots_in(pieces: Pieces) -> set[str]:
    return {slot[0] for text, _ in pieces for slot in SLOT.finditer(text)}


def _with_typed_parts(
    message: dict[str, Any], known: Placeholders, slots: list[tuple[str, str]]
) -> dict[str, Any]:
    """Turn slots into typed parts, and add each slot and its kind to `slots`."""
    parts, n_before = [], len(slots)
    for text in _texts(message):
        start = 0
        for slot in SLOT.finditer(text):
            if slot[1] in known:
                parts += [{"type": "text", "text": text[start : slot.start()]}, {"type": slot[1]}]
                slots.append((slot[0], slot[1]))
                start = slot.end()
        parts.append({"type": "text", "text": text[start:]})
    if len(slots) == n_before:
        return message
    return message | {"content": [part for part in parts if part.get("text") != ""]}


def _with_slots(pieces: Pieces, known: Placeholders, slots: list[tuple[str, str]]) -> Pieces:
    """Put the slots back for the placeholders. The result is empty if there are more of those than media."""
    found: Pieces = []
    waiting, before, index = slots[::-1], "", 0
    while index < len(pieces):
        text, marker = pieces[index]
        kinds = [kind for kind, run in known.items() if _is_run(pieces[index : index + len(run)], run)]
        if not kinds:
            found.append((before + text, marker))
            before, index = "", index + 1
            continue
        if not waiting or waiting[-1][1] not in kinds:
            return []
        slot, kind = waiting.pop()
        before, index = before + text + slot, index + len(known[kind])
    return found


def _is_run(pieces: Pieces, markers: tuple[str, ...]) -> bool:
    return tuple(marker for _, marker in pieces) == markers and not any(text for text, _ in pieces[1:])
