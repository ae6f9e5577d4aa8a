"""A model's chat template: messages in, text and control markers out."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from .._util.errors import TemplateError
from .._util.files import StrPath, user_path
from .._util.plain_data import plain
from .._util.wording import worded
from .markers import Markers, unflag
from .messages import Messages
from .sandbox import MAX_OUTPUT, MAX_STEPS, compile_template

Pieces = list[tuple[str, str | None]]  # plain text, and the marker after it

_RESERVED = ("messages", "tools", "bos_token", "eos_token", "raise_exception", "strftime_now")


def template_source(given: StrPath | None) -> str | None:
    """Read a user's template, as Jinja or as the path of a file. Raises `TemplateError` and `OSError`."""
    if given is None:
        return None
    what: str
    if isinstance(given, str):
        source, what = given, worded("`chat_template={!r}`", given[:80])
    else:
        path = user_path(given)
        try:
            source, what = path.read_text("utf-8-sig"), str(path)
        except UnicodeDecodeError:
            raise TemplateError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if source and "{{" not in source and "{%" not in source:
        raise TemplateError(
            worded(
                "{} renders no message. Give a template's Jinja source, or its file as a pathlib.Path.", what
            )
        )
    return source


class ChatTemplate:
    """Renders one Jinja template. `special` holds variables such as `bos_token`. Raises `TemplateError`."""

    def __init__(self, source: str, markers: Markers, special: Mapping[str, str]) -> None:
        self.source, self.flag = source, markers.flag
        self._markers, self._special = markers, special
        self._flagged_special = {name: markers.flag(value) for name, value in special.items()}
        self._plain, self._flagged = compile_template(source, None), compile_template(source, markers)

    def render(self, messages: Messages, tools: object, variables: Mapping[str, Any] | None) -> Pieces:
        """Render messages that are in the template's own style, ready for the assistant's reply."""
        extra = plain("template_vars", variables or {}, MAX_OUTPUT)
        if reserved := extra.keys() & _RESERVED:
            raise ValueError(worded("`template_vars` cannot set {}", reserved.pop()))
        pieces = self.fill(_variables(messages, tools, extra))
        if "messages" not in self.source:
            raise TemplateError("the chat template renders no message: it never uses `messages`")
        return pieces

    def fill(self, data: dict[str, Any]) -> Pieces:
        """Render these variables, which hold plain data."""
        now = datetime.now()
        flagged = self._flagged(self._flagged_special | data, now, MAX_STEPS)
        if unflag(flagged) != unflag(self._plain({**self._special, **data}, now, MAX_STEPS)):
            raise TemplateError("the chat template's own markers cannot be told from those in these messages")
        return list(self._markers.split(flagged))

    def try_render(
        self, messages: Messages, tools: object, variables: Mapping[str, Any], max_steps: int
    ) -> Pieces | None:
        """Render messages of our own, or return None if the template refuses them."""
        data = self._flagged_special | _variables(messages, tools, variables)
        try:
            return list(self._markers.split(self._flagged(data, datetime.now(), max_steps)))
        except TemplateError:
            return None


def _variables(messages: Messages, tools: object, extra: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "messages": messages,
        "tools": tools or None,
        "documents": None,
        "add_generation_prompt": True,
        **extra,
    }
