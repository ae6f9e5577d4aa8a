"""Reads a value that stands between tags with no quotes, and gives it on as JSON text."""

from __future__ import annotations

import json
from collections.abc import Callable

from .._grammar.form import OWN_KEY, Pairs, Tags, string_end
from .._grammar.schemas import subschemas
from .._grammar.schemas.subschemas import Json
from .._util.plain_data import MAX_DEPTH
from .cursor import Cursor, Reading, Sink, Unreadable
from .values import ValueReader


def read_key(cursor: Cursor, lead: str) -> Reading[str]:
    """Read a key, up to the text that follows it. Raises `Unreadable`."""
    parts: list[str] = []
    yield from cursor.until([(lead.lstrip() or lead)[0]], parts.append)
    key = "".join(parts).strip()
    if not key or "\n" in key:
        raise Unreadable
    return key


class BareValueReader:
    """Nothing but the schema, which `root` is the whole of, tells the string "1" from the number here.

    Its readers raise `Unreadable`.
    """

    def __init__(
        self,
        cursor: Cursor,
        pairs: Pairs,
        root: Json,
        values: ValueReader,
        spell: Callable[[str], str],
        emit: Sink,
    ) -> None:
        self._cursor, self._pairs, self._root = cursor, pairs, root
        self._values, self._spell, self._emit = values, spell, emit

    def value(self, kinds: list[Json], before: str, after: str, depth: int = 0) -> Reading[None]:
        """Read a value of one of these `kinds`, from the end of the tag `before` to the start of `after`."""
        if depth >= MAX_DEPTH - 8:
            raise Unreadable
        types = {kind["type"]: kind for kind in reversed(kinds)}
        for name, tags in ("array", self._pairs.items), ("object", self._pairs.members):
            if tags and name in types and (yield from self._opens(tags, after, "string" in types)):
                yield from self._container(types[name], tags, after, depth + 1)
                return
        if "string" not in types:
            yield from self._values.value()
            return
        yield from self._cursor.take_exactly(before[len(before.rstrip()) :])
        if len(types) == 1:
            self._emit('"')
            yield from self._string(after, self._values.text)
            self._emit('"')
            return
        parts: list[str] = []
        yield from self._string(after, parts.append)
        text = self._spell("".join(parts))
        value = self._values.spelled_by(text)
        found = subschemas.type_of(value)
        is_allowed = found in types or (found == "integer" and "number" in types)
        is_text = found == "string" or not is_allowed or any(kind.get("const") == text for kind in kinds)
        self._emit(json.dumps(text if is_text else value, ensure_ascii=False))

    def _opens(self, tags: Tags, after: str, may_be_string: bool) -> Reading[bool]:
        """Tell whether a container in these tags comes next.

        Nothing at all is an empty one, or an empty string.
        """
        if (yield from self._cursor.ahead(after)) is not None:
            return not may_be_string
        return (yield from self._cursor.ahead(tags.opener.partition(OWN_KEY)[0])) is not None

    def _container(self, node: Json, tags: Tags, after: str, depth: int) -> Reading[None]:
        cursor, is_list, comma = self._cursor, node["type"] == "array", ""
        start, _, lead = tags.opener.partition(OWN_KEY)
        self._emit("[" if is_list else "{")
        while (yield from cursor.ahead(after)) is None:
            self._emit(comma)
            yield from cursor.expect(start)
            own, schema, comma = tags, node.get("items", True), ", "
            if not is_list:
                key = yield from read_key(cursor, lead)
                yield from cursor.expect(lead)
                self._emit(json.dumps(self._spell(key), ensure_ascii=False) + ": ")
                own, schema = tags.for_key(key), subschemas.member(self._root, node, key)
            yield from self.value(subschemas.by_type(self._root, schema), own.opener, own.closer, depth)
            yield from cursor.expect(own.closer)
        self._emit("]" if is_list else "}")

    def _string(self, after: str, sink: Sink) -> Reading[None]:
        cursor, wrapper = self._cursor, self._pairs.wrapper
        if wrapper and (yield from cursor.starts_with(wrapper.opener)):
            yield from self._wrapped(wrapper, after, sink)
            return
        characters = {spelling: character for character, spelling in self._pairs.escapes}
        while (
            marker := (yield from cursor.until([after, string_end(after), *characters], sink))
        ) in characters:
            sink(characters[cursor.skip(len(marker or ""))])
        if not marker:
            raise Unreadable

    def _wrapped(self, wrapper: Tags, after: str, sink: Sink) -> Reading[None]:
        """Read a string inside its wrapper.

        A string that holds the wrapper's closer may be cut there into two wrapped parts.
        """
        cursor = self._cursor
        cursor.skip(len(wrapper.opener))
        while (yield from cursor.until([wrapper.closer], sink)):
            if (yield from cursor.starts_with(wrapper.closer + wrapper.opener)):
                cursor.skip(len(wrapper.closer + wrapper.opener))
            elif (yield from cursor.ahead(wrapper.closer + after)) is not None:
                cursor.skip(len(wrapper.closer))
                return
            else:
                sink(cursor.skip(1))
        raise Unreadable
