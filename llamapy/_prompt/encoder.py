"""A model's vocabulary, chat template and projector, as the means to make its prompts."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence

from .._grammar.constraint import Lexicon
from .._safe.projector import NO_MTMD, Cancel, has_mtmd
from .._safe.spans import Encoded, Medium, Span
from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import TemplateError
from .._util.wording import worded
from .formats import known
from .formats.dialect import Dialect
from .markers import Markers
from .media.parts import SLOT
from .media.projection import Projection
from .template import ChatTemplate, Pieces

_TEMPLATE_KEY = "tokenizer.chat_template"
_MARKER = re.compile(r"<.+>|\[.+\]|[^\w\s]\S*[^\W\d_]\S*[^\w\s]")  # letters inside punctuation


class Encoder:
    """A model and its contexts share one. It works while any of them is open."""

    def __init__(
        self,
        vocab: VocabHandle,
        metadata: Mapping[str, str],
        template: str | None,
        projection: Projection | None = None,
    ) -> None:
        self.vocab, self.projection = vocab, projection
        self.source = metadata.get(_TEMPLATE_KEY) if template is None else template
        self._tool_source = metadata.get(f"{_TEMPLATE_KEY}.tool_use") if template is None else None
        self._compiled: dict[str, Dialect] = {}

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        """Each control token, by its marker."""
        return {self.vocab.text(token): token for token in sorted(self.vocab.control | self.vocab.unknown)}

    @functools.cached_property
    def _markers(self) -> dict[str, int]:
        """What only the template may write: control tokens, and added ones that it uses, such as <think>."""
        added = {self.vocab.text(token): token for token in sorted(self.vocab.added)}
        sources = f"{self.source} {self._tool_source} {known.MARKERS}"
        used = (marker for marker in added if _MARKER.fullmatch(marker) and marker in sources)
        return self.controls | {marker: added[marker] for marker in used}

    @functools.cached_property
    def _reserved(self) -> frozenset[int]:
        return frozenset(self._markers.values()) - self.vocab.unknown

    @functools.cached_property
    def lexicon(self) -> Lexicon:
        vocab = self.vocab
        pieces = [vocab.piece(token) for token in range(vocab.n_tokens)]
        return Lexicon(pieces, vocab.control | vocab.unknown | vocab.eog, vocab.eog, vocab.continuation)

    def dialect(self, with_tools: bool) -> Dialect:
        source = (self._tool_source if with_tools else None) or self.source
        if not source:
            raise TemplateError(
                worded("this model has no chat template; give it one with `chat_template=`, or pass text")
            )
        if source not in self._compiled:
            ids = {name: self.vocab.special[name] for name in ("bos", "eos", "pad", "sep", "mask")}
            ids["unk"] = min(self.vocab.unknown, default=None)
            special = {f"{name}_token": self.vocab.text(id) for name, id in ids.items() if id is not None}
            template = ChatTemplate(source, Markers(self._markers), special)
            self._compiled[source] = Dialect(template, self._markers, self.vocab.eog)
        return self._compiled[source]

    def bare_template(self) -> ChatTemplate:
        """Compile the template as it is, for one that renders something other than messages."""
        return ChatTemplate(self.source or "", Markers(self._markers), {})

    def pieces_of(self, trusted: str) -> Pieces:
        """Split a text of the model's own at its markers."""
        markers = Markers(self._markers)
        return list(markers.split(markers.flag(trusted)))

    def raw(self, text: str) -> list[int]:
        """Tokenize the start of a text, in which markers are control tokens."""
        tokens = self.vocab.tokenize(text, True, True)
        if self.vocab.add_eos and tokens[-1:] == [self.vocab.special["eos"]]:
            del tokens[-1]  # it would tell the model that the text is over
        return tokens if text else []

    def following(self, text: str) -> list[int]:
        """Tokenize users' text in the middle of a text, where no space may be added."""
        tokens = self.vocab.continuation(text.encode())
        return tokens if self._reserved.isdisjoint(tokens) else self.vocab.plain(text, self._reserved)

    def encode(self, pieces: Pieces, media: Sequence[Medium] = ()) -> list[int]:
        """Tokenize a rendering. The template's markers become control tokens, and nothing else can."""
        tokens: list[int] = []
        for text, marker in pieces:
            control = None if marker is None else self._markers[marker]
            if tokens and tokens[-1] in self.vocab.strip_after:
                text = text.lstrip()
            if control in self.vocab.strip_before:
                text = text.rstrip()
            start = 0
            for slot in SLOT.finditer(text) if media else ():
                tokens += self._plain(text[start : slot.start()]) + self.medium(media[int(slot[2])])
                start = slot.end()
            tokens += self._plain(text[start:])
            tokens += () if control is None else (control,)
        return tokens

    def _plain(self, text: str) -> list[int]:
        return self.vocab.plain(text, self._reserved) if text else []

    def medium(self, medium: Medium) -> list[int]:
        """Lay a medium out as tokens. Raises `ValueError`."""
        if not self.projection:
            why = (
                worded("this model has no projector, and takes only text; see `mmproj=`")
                if has_mtmd()
                else NO_MTMD
            )
            raise ValueError(f"{medium.name} cannot be used: {why}")
        return self.projection.tokens(medium)

    def embeddings(self, spans: list[Span], cancel: Cancel) -> dict[int, Encoded]:
        assert self.projection  # which made the spans
        return self.projection.encode(spans, cancel)
