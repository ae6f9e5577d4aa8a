"""Turns the tokens of a reply into text, reasoning and tool calls, as they arrive."""

from __future__ import annotations

import codecs
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .._grammar.form import CallForm, Format, Thought
from .._grammar.schemas.subschemas import Json
from .._util.wording import worded
from .call_reader import CallReader
from .calls import ToolCall
from .cursor import Cursor, Reading, Sink, Unreadable
from .parts import Fragment, Parts, Stopped

MAX_STOPS, MAX_STOP_LENGTH = 256, 1024

# Where a reply can be: before any header, in a thought, at the start of the answer, or further on in it.
Place = Literal["header", "thought", "answer", "text"]


@dataclass(frozen=True)
class Syntax:
    """What a reply may hold besides text. `tools` has each one's parameters, by its name."""

    stops: Sequence[str] = ()
    form: Format = field(default_factory=Format)
    start: Place = "text"
    tools: Mapping[str, Json] = field(default_factory=dict)
    answer: Literal["free", "json", "exact"] = "free"  # nothing in a constrained answer is a marker
    control: Collection[int] = ()  # the tokens that are left out of text
    drop_space: bool = False  # a first space is the tokenizer's, not the reply's
    parallel_calls: bool = True

    def __post_init__(self) -> None:
        if len(self.stops) > MAX_STOPS or not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stops):
            raise ValueError(
                worded("`stop` takes up to {} strings of 1 to {} characters", MAX_STOPS, MAX_STOP_LENGTH)
            )

    @property
    def markers(self) -> list[str]:
        """The strings that can end a run of text or of reasoning, as the model spells them."""
        form = self.form
        found = [form.separator, *form.ends, *(call.trigger for call in form.calls if self.tools)]
        found += [form.thought.closer.lstrip()] if form.thought else []
        return [form.symbols.spell(marker) for marker in found if marker]


class ReplyParser:
    """Call `feed` with each token and `finish` once, and `take` whenever convenient."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax, self._form = syntax, syntax.form
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = syntax.drop_space
        self._cursor = Cursor()
        self._parts = Parts(syntax.stops, syntax.form.symbols, syntax.control)
        self._forms = syntax.form.calls if syntax.tools else ()
        self._triggers = sorted({form.trigger for form in self._forms if form.trigger})
        self._opening: str | None = None
        self._is_plain = False  # all the rest is text
        self._is_idle = False  # and nothing is held back
        self._is_in_run = False  # of text or reasoning
        self.in_thought = False
        self._is_cut = False
        self.n_calls = 0  # outside thoughts
        self.stopped = False
        self.stop_string: str | None = None
        self._is_call_broken = False  # the last one, which then stays text
        self._reading = self._read()
        self._advance("")

    def feed(self, piece: bytes, token: int | None = None) -> None:
        self._is_idle = False
        if self.stopped:
            return
        if token in self._form.symbols.by_token:
            text = self._decoder.decode(b"", final=True) + self._form.symbols.by_token[token]
        elif token in self._syntax.control and not self._parts.is_in_stop(piece.decode(errors="replace")):
            return
        else:
            text = self._decoder.decode(piece.removeprefix(b" ") if self._drop_space else piece)
            self._drop_space = self._drop_space and not piece
        self._advance(text)

    def plain(self, piece: bytes, token: int) -> str | None:
        """Return a token's text if it is no more than that, which is quicker than `feed` and `take`."""
        if not self._is_idle or token in self._syntax.control or token in self._form.symbols.by_token:
            return None
        if piece.isascii() and not self._parts.may_stop(text := piece.decode()):
            return text
        return None

    def take(self) -> Fragment:
        """Return the text, reasoning and parts of calls that have become certain since the last call."""
        is_settled = self._is_plain and not (self.stopped or self._drop_space or self.half_character)
        self._is_idle = is_settled and self._parts.holds_nothing
        return self._parts.take()

    def finish(self, is_cut: bool = False) -> list[ToolCall]:
        """Release all that is held back. What is not a whole call of a known tool stays text.

        `is_cut` says that the model had not ended the reply.
        """
        self._cursor.ended, self._is_cut = True, is_cut
        if not self.stopped:
            self._advance(self._decoder.decode(b"", final=True))
        self.close()
        if self._form.pads_text and self._syntax.answer == "free":
            self._parts.drop_space()
        return self._parts.finish()

    def close(self) -> None:
        """Stop parsing.

        Its owner must call this or `finish`: a waiting generator and its parser hold each other.
        """
        self._reading.close()

    @property
    def half_character(self) -> bytes:
        """The bytes of a character that has only begun."""
        return self._decoder.getstate()[0]

    @property
    def waits_for_marker(self) -> bool:
        """Whether nothing but a whole marker, which has not begun, can change where the reply is."""
        return self._is_plain or (self._is_in_run and not self._cursor.rest)

    def take_opening(self) -> str | None:
        """Return the start of any section of calls, or message that may be one, just opened."""
        opening, self._opening = self._opening, None
        return opening

    def _advance(self, text: str) -> None:
        try:
            if self._is_plain:
                self._parts.say(text)
            else:
                self._cursor.feed(text)
                next(self._reading, None)
        except Stopped as stopped:
            self.stopped, self.stop_string = True, stopped.args[0]

    def _read(self) -> Reading[None]:
        place: Place | None = self._syntax.start
        self._parts.trims = bool(self._forms) or self._form.pads_text
        if place == "answer" and self._syntax.answer != "exact":
            yield from self._cursor.skip_space()
        while place:
            if place == "header":
                place = yield from self._header()
            elif place == "thought":
                place = yield from self._thought()
            else:
                place = yield from self._answer(at_start=place == "answer")

    def _run_until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        self._is_in_run = True
        marker = yield from self._cursor.until(markers, sink)
        self._is_in_run = False
        return marker

    def _header(self) -> Reading[Place]:
        cursor, form = self._cursor, self._form
        if form.separator and self._forms:
            self._opening = cursor.rest
        if form.thought and (yield from cursor.take(form.thought.opener)):
            self._opening = None
            return "thought"
        if form.thought and not form.separator and (yield from cursor.take(form.thought.closer)):
            yield from self._joint(form.thought)  # some models say so that they will not think
        return "answer"

    def _joint(self, thought: Thought) -> Reading[None]:
        if self._syntax.answer == "exact":
            yield from self._cursor.take_exactly(thought.joint)
        else:
            yield from self._cursor.skip_space()

    def _thought(self) -> Reading[Place | None]:
        """Parse a thought.

        A call in a thought counts only if the model ends its reply without closing the thought.
        """
        cursor, thought = self._cursor, self._form.thought
        assert thought
        self.in_thought = True
        self._parts.begin_thought()
        closer = thought.closer.lstrip()
        markers = [closer, *(() if self._form.separator else self._triggers)]
        held = [""] if thought.unmarked else []  # what may yet be the answer: all from the first call on

        def keep(text: str) -> None:
            if held:
                held.append(text)
            else:
                self._parts.think(text)

        while (marker := (yield from self._run_until(markers, keep))) not in (closer, None):
            if section := (yield from self._section(is_real=False)):
                held.append(section)
            else:
                keep(self._form.symbols.spell(cursor.skip(len(marker or ""))))
        self.in_thought = False
        if marker is None and held and not self._is_cut:
            cursor.unread("".join(held))
            return "answer"
        self._parts.think(self._form.symbols.spell("".join(held)))
        if marker is None:
            return None
        cursor.skip(len(closer))
        if self._form.separator:
            return "header"
        yield from self._joint(thought)
        return "answer"

    def _answer(self, at_start: bool) -> Reading[Place | None]:
        cursor, form = self._cursor, self._form
        has_calls = at_start and (yield from self._answer_start())
        markers = [] if self._syntax.answer != "free" and not has_calls else self._markers()
        if not markers:
            self._is_plain = True
            self._parts.say(cursor.rest)
            return None
        while marker := (yield from self._run_until(markers, self._parts.say)):
            if marker == form.separator:
                cursor.skip(len(marker))
                return "header"
            if marker in form.ends:
                if not (yield from self._ending(marker)):
                    self._parts.say(cursor.skip(len(marker)))
            elif not (yield from self._sections()):
                self._parts.show_markers()
                self._parts.say(cursor.skip(len(marker)))
        return None

    def _markers(self) -> list[str]:
        form = self._form
        return [*form.ends, *([form.separator] if form.separator else self._triggers)]

    def _ending(self, marker: str) -> Reading[bool]:
        """Pass the marker if the reply ends after it, or calls follow."""
        cursor = self._cursor
        for trigger in self._triggers:
            if (yield from cursor.ahead(marker + trigger)):
                cursor.skip(len(marker))
                return True
        offset = len(marker)
        while (found := (yield from cursor.peek(offset))).isspace():
            offset += 1
        cursor.skip(0 if found else offset)
        return not found

    def _answer_start(self) -> Reading[bool]:
        """Pass the header of the text, or else any calls. Returns whether there were calls."""
        for opener in self._form.text_openers:
            if (yield from self._cursor.take(opener)):
                yield from self._cursor.take_exactly(opener[len(opener.rstrip()) :])
                self._opening = None
                self._parts.begin_text()
                return False
        for form in self._forms:
            is_open = (yield from self._cursor.ahead(form.trigger or form.opening)) is not None
            if is_open and (yield from self._sections()):
                return True
            if is_open:
                self._parts.show_markers()
                break
        return False

    def _sections(self) -> Reading[bool]:
        """Read the sections that follow each other here. Returns whether there were any."""
        if not (yield from self._section(is_real=True)):
            return False
        while not self._form.separator and (yield from self._next_section()):
            pass
        return True

    def _next_section(self) -> Reading[bool]:
        """Find the next section of calls. Forms that have no trigger are looked for after a call too."""
        for form in self._forms:
            if not form.trigger and (yield from self._cursor.ahead(form.between + form.opening)):
                between = self._cursor.skip((yield from self._cursor.ahead(form.between)) or 0)
                if (yield from self._section(is_real=True)):
                    return True
                self._parts.say(between)
                break
        return False

    def _section(self, is_real: bool) -> Reading[str]:
        """Read calls, and return their text. The cursor stays before whatever has not begun to be one."""
        may_be_prose = self._cursor.rest.lstrip()[:1].isalnum()  # a trigger of plain words forces no call
        if not (self._form.separator or may_be_prose):
            self._opening = self._cursor.rest
        read: list[str] = []
        for form in self._forms:
            if text := (yield from self._call(form, form.lead, is_real)):
                read.append(text)
                break
        while read and form.lead:
            length = yield from self._cursor.ahead(form.tail, or_end=True)
            if form.tail and length is not None:
                read.append(self._cursor.skip(length))
                if is_real and self._is_call_broken:
                    self._parts.say(read[-1])
                break
            if not (text := (yield from self._call(form, form.between, is_real))):
                break
            read.append(text)
        self._opening = None
        return "".join(read)

    def _call(self, form: CallForm, before: str, is_real: bool) -> Reading[str]:
        cursor, parts = self._cursor, self._parts
        is_wanted = is_real and (self._syntax.parallel_calls or not self.n_calls)
        on_arguments = parts.add_arguments if is_wanted else lambda _call, _text: None
        reader = CallReader(cursor, form, self._syntax.tools, self._form.symbols.spell, on_arguments)
        cursor.mark()
        try:
            yield from cursor.expect(before)
            call = yield from reader.read()
        except Unreadable:
            text = cursor.unmark()
            if not reader.has_begun:
                cursor.unread(text)
                return ""
            # It is never read again: that would stream it twice, or find a call that one of its strings
            # quotes.
            if is_real:
                parts.show_markers()
                parts.say(text)
            self._is_call_broken = True
            return text
        self._is_call_broken = False
        if is_wanted:
            self.n_calls += 1
            parts.add_call(call)
        return cursor.unmark()
