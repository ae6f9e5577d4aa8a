"""Reads one tool call in a `CallForm`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping

from .._grammar.form import ARGUMENTS, NAME, SLOT, CallForm, Pairs
from .._grammar.schemas import subschemas
from .._grammar.schemas.subschemas import Json
from .bare_values import BareValueReader, read_key
from .calls import ToolCall, new_id
from .cursor import Cursor, Reading, Unreadable
from .values import ValueReader

_NAME = re.compile(r"[\w.-]*")

# Takes the call as far as it is known, which is its name and id, and more of its arguments' JSON.
OnArguments = Callable[[ToolCall, str], None]


class CallReader:
    """Parses the calls of a reply. `tools` has each one's parameters, by its name."""

    def __init__(
        self,
        cursor: Cursor,
        form: CallForm,
        tools: Mapping[str, Json],
        spell: Callable[[str], str],
        on_arguments: OnArguments,
    ) -> None:
        self._cursor, self._form, self._tools, self._spell = cursor, form, tools, spell
        self._on_arguments = on_arguments
        self._values = ValueReader(cursor, form.notation, spell, self._emit)
        self._call: ToolCall | None = None
        self._json: list[str] = []

    @property
    def has_begun(self) -> bool:
        """Whether it has reached the arguments."""
        return bool(self._json)

    def read(self) -> Reading[ToolCall]:
        """Read a section of calls. Raises `Unreadable`."""
        *parts, closing = SLOT.split(self._form.shape)
        for part in parts:
            if part == ARGUMENTS:
                yield from self._pairs(self._form.pairs) if self._form.pairs else self._object()
            elif SLOT.fullmatch(part):
                yield from self._cursor.skip_space()
                word = yield from self._cursor.run(_NAME)
                if part == NAME:
                    if not (yield from self._cursor.peek()):  # it may be the start of another tool's name
                        raise Unreadable
                    self._name(word)
            else:
                yield from self._cursor.expect(part)
        yield from self._cursor.expect(closing, or_end=True)
        assert self._call
        return ToolCall(self._call.name, json.loads("".join(self._json)), self._call.id)

    def _name(self, name: str) -> None:
        if name not in self._tools or (self._call and self._call.name != name):
            raise Unreadable
        if not self._call:
            self._call = ToolCall(name, {}, new_id())
            if self._json:  # some forms name the tool last
                self._on_arguments(self._call, "".join(self._json))

    def _emit(self, text: str) -> None:
        self._json.append(text)
        if self._call and text:
            self._on_arguments(self._call, text)

    def _object(self) -> Reading[None]:
        if (yield from self._cursor.skip_space()) == "{":
            yield from self._values.value()
            return
        parts: list[str] = []
        yield from ValueReader(self._cursor, self._form.notation, self._spell, parts.append).value()
        value = json.loads("".join(parts))
        if isinstance(value, str):  # as OpenAI's API has them
            value = self._values.spelled_by(value or "{}")
        if not isinstance(value, dict | None):
            raise Unreadable
        self._emit(json.dumps(value or {}, ensure_ascii=False))

    def _pairs(self, pairs: Pairs) -> Reading[None]:
        cursor = self._cursor
        if (yield from cursor.take(pairs.empty)):
            self._emit("{}")
            return
        yield from cursor.expect(pairs.first)
        self._emit("{")
        while True:
            own = yield from self._pair(pairs)
            if (yield from cursor.take(own.last)):
                break
            yield from cursor.expect(own.between)
            self._emit(", ")
        self._emit("}")

    def _pair(self, pairs: Pairs) -> Reading[Pairs]:
        """Read one key and its value, and return the form as it is for that key."""
        cursor = self._cursor
        key = yield from read_key(cursor, pairs.lead)
        pairs = pairs.for_key(key)
        self._emit(json.dumps(self._spell(key), ensure_ascii=False) + ": ")
        is_marked = pairs.string_lead != pairs.lead and (yield from cursor.take(pairs.string_lead))
        if not is_marked:
            yield from cursor.expect(pairs.lead)
        if pairs.strings == "unescaped" and (yield from cursor.skip_space()) in ('"', "'"):
            yield from self._unescaped(pairs)
        elif pairs.strings == "raw":
            root = self._tools[self._call.name] if self._call else {}
            kinds = subschemas.by_type(root, subschemas.member(root, root, key))
            if pairs.string_lead != pairs.lead:  # the lead has told whether it is a string
                kinds = [{"type": "string"}] if is_marked else [k for k in kinds if k["type"] != "string"]
            reader = BareValueReader(cursor, pairs, root, self._values, self._spell, self._emit)
            yield from reader.value(kinds, pairs.string_lead, pairs.after)
        else:
            yield from self._values.value()
        return pairs

    def _unescaped(self, pairs: Pairs) -> Reading[None]:
        cursor = self._cursor
        quote = cursor.skip(1)
        self._emit('"')
        if not (
            yield from cursor.until([quote + pairs.between[0], quote + pairs.last[0]], self._values.text)
        ):
            raise Unreadable
        cursor.skip(1)
        self._emit('"')
