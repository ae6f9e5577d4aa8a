"""A model's chat template: messages in, text and control markers out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any

from .._errors import TemplateError
from .._files import StrPath, user_path
from .._plain import plain, strict_json
from .._reply import calls
from .markers import Markers, unflag
from .sandbox import MAX_OUTPUT, compile_template

Message = Mapping[str, Any]
Pieces = list[tuple[str, str | None]]  # plain text, and the marker after it

_RESERVED = ("messages", "tools", "bos_token", "eos_token", "raise_exception", "strftime_now")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates disagree on the name
_PROBE_TEXT = "probe-7f3a"
_PROBE_USER = {"role": "user", "content": _PROBE_TEXT}


def template_source(given: StrPath | None) -> str | None:
    """A user's template, as Jinja or as the path of a file. Raises `TemplateError` and `OSError`."""
    if given is None:
        return None
    if isinstance(given, str):
        source, what = given, f"chat_template={given[:80]!r}"
    else:
        path = user_path(given)
        try:
            source, what = path.read_text("utf-8-sig"), str(path)
        except UnicodeDecodeError:
            raise TemplateError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if source and "{{" not in source and "{%" not in source:
        raise TemplateError(
            f"{what} renders no message. Give a template's Jinja source, or its file as a pathlib.Path."
        )
    return source


def conversation(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Check OpenAI-style messages, and copy them in the form that templates expect."""
    found: list[dict[str, Any]] = plain("the conversation", list(messages), MAX_OUTPUT)
    if not found:
        raise ValueError("the conversation is empty")
    return [_message(message, f"message {index}") for index, message in enumerate(found)]


def _message(given: Any, name: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise TypeError(f"{name} must be a dict with a role and content, not {type(given).__name__}")
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(message.get("role"), str) or not re.fullmatch(r"[\w-]+", message["role"]):
        raise ValueError(f"{name} needs a role such as 'user', not {message.get('role')!r}")
    made = message.get("tool_calls", [])
    if not isinstance(made, list) or not all(isinstance(call, dict) for call in made):
        raise TypeError(f"the tool_calls of {name} must be a list of dicts")
    if "content" not in message and not made:
        raise ValueError(f"{name} has no content")
    content = message.setdefault("content", "")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError(f"{name} has a part that is not text, and only text is supported")
    elif not isinstance(content, str):
        raise TypeError(
            f"the content of {name} must be a string or a list of parts, not {type(content).__name__}"
        )
    for call in made:
        function = call.get("function", call)
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
            with suppress(ValueError, RecursionError):  # OpenAI's are JSON text, and templates want the value
                function["arguments"] = plain(name, strict_json.decode(arguments), MAX_OUTPUT)
    for key in _REASONING_KEYS:
        if key in message:
            return dict.fromkeys(_REASONING_KEYS, message[key]) | message
    return message


class ChatTemplate:
    """Raises `TemplateError`. `special` holds variables such as `bos_token`."""

    def __init__(self, source: str, markers: Markers, special: Mapping[str, str]) -> None:
        self._markers, self._special = markers, special
        self._reads_messages = "messages" in source
        self._plain, self._flagged = compile_template(source, None), compile_template(source, markers)

    def render(
        self,
        messages: list[dict[str, Any]],
        offered: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Pieces:
        """Render a checked `conversation`, ready for the assistant's reply."""
        extra = plain("template_vars", variables or {}, MAX_OUTPUT)
        if not isinstance(extra, dict):
            raise TypeError(f"template_vars must be a mapping, not {type(variables).__name__}")
        if reserved := extra.keys() & _RESERVED:
            raise ValueError(f"template_vars cannot set {reserved.pop()}")
        if any(isinstance(message["content"], list) for message in messages) and not self._takes_parts:
            messages = [_joined(message) for message in messages]
        elif self._needs_parts:
            messages = [_in_parts(message) for message in messages]
        data, now = self._variables(messages, offered) | extra, datetime.now()
        flagged = self._flagged(data | {k: self._markers.flag(v) for k, v in self._special.items()}, now)
        if unflag(flagged) != self._plain(data, now):
            raise TemplateError("the chat template's own markers cannot be told from those in these messages")
        if not self._reads_messages:
            raise TemplateError("the chat template renders no message: it never uses `messages`")
        return list(self._markers.split(flagged))

    def render_following(
        self,
        messages: list[dict[str, Any]],
        offered: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> Pieces:
        """What follows an unfinished reply: the end of that turn, then `messages`."""
        reply = f"{_PROBE_TEXT}-reply"
        pieces = self.render(
            [_PROBE_USER, {"role": "assistant", "content": reply}, *messages], offered, variables
        )
        for index, (text, marker) in enumerate(pieces):
            if reply in text:
                return [(text.partition(reply)[2], marker), *pieces[index + 1 :]]
        raise TemplateError("the chat template leaves out the assistant's replies")

    def _variables(self, messages: list[dict[str, Any]], offered: Any) -> dict[str, Any]:
        fixed = {"messages": messages, "tools": offered, "documents": None, "add_generation_prompt": True}
        return {**self._special, **fixed}

    def _probe(self, messages: list[Any], offered: Any = None) -> str:
        try:
            return self._plain(self._variables(messages, offered), datetime.now())
        except TemplateError:
            return ""

    @cached_property
    def _takes_parts(self) -> bool:
        rendered = self._probe([_in_parts(_PROBE_USER)])
        return _PROBE_TEXT in rendered and repr(_PROBE_TEXT) not in rendered

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for models with vision silently drop content that is a string."""
        return _PROBE_TEXT not in self._probe([_PROBE_USER]) and self._takes_parts

    @cached_property
    def _with_probe_tool(self) -> str:
        parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "x"}}}
        function = {"name": calls.PROBE, "description": f"{_PROBE_TEXT}-tool", "parameters": parameters}
        offered = [
            {"type": "function", "function": function | {"parameters": parameters | {"required": ["x"]}}}
        ]
        call = {
            "id": "123456789",
            "type": "function",
            "function": {"name": calls.PROBE, "arguments": {"x": 1}},
        }
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": "1", "tool_call_id": call["id"], "name": calls.PROBE}
        return self._probe([_PROBE_USER], offered) + self._probe([_PROBE_USER, called, result], offered)

    def check_shows_tools(self) -> None:
        if f"{_PROBE_TEXT}-tool" not in self._with_probe_tool:
            raise TemplateError(
                "this chat template ignores tools; give the model another with chat_template="
            )

    def tool_format(self) -> calls.Format:
        self.check_shows_tools()
        form = calls.detect(self._with_probe_tool)
        if form is None:
            raise TemplateError("this model's tool calls are not in the Hermes, Llama 3 or Mistral format")
        return form


def _joined(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return (
        message if isinstance(content, str) else message | {"content": "\n".join(p["text"] for p in content)}
    )


def _in_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
