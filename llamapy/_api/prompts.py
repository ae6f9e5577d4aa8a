"""Turns text, token ids and messages into a model's tokens."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import TemplateError
from .._loop.cache import common_prefix
from .._safe.vocab import VocabHandle
from .._text import tools
from .._text.markers import Markers
from .._text.template import ChatTemplate, Message, Pieces, conversation

if TYPE_CHECKING:
    from llguidance import LLTokenizer

Prompt = str | Sequence[int] | np.ndarray[Any, Any] | Sequence[Message]

_TEMPLATE_KEY = "tokenizer.chat_template"


class Prompts:
    """What a model and its contexts share for this. It works while any of them is open."""

    def __init__(self, vocab: VocabHandle, metadata: Mapping[str, str], template: str | None) -> None:
        self.vocab = vocab
        self.source = metadata.get(_TEMPLATE_KEY) if template is None else template
        self._tool_source = metadata.get(f"{_TEMPLATE_KEY}.tool_use") if template is None else None
        self._compiled: dict[str, ChatTemplate] = {}

    @functools.cached_property
    def controls(self) -> dict[str, int]:
        """Each control token by its marker."""
        return {self.vocab.text(token): token for token in sorted(self.vocab.control | self.vocab.unknown)}

    @functools.cached_property
    def _markers(self) -> dict[str, int]:
        """What only the template may write: control tokens, and added ones that it uses, such as <think>."""
        added = {self.vocab.text(token): token for token in sorted(self.vocab.added)}
        sources = f"{self.source} {self._tool_source}"
        used = (marker for marker in added if re.fullmatch(r"<.+>|\[.+\]", marker) and marker in sources)
        return self.controls | {marker: added[marker] for marker in used}

    @functools.cached_property
    def _reserved(self) -> frozenset[int]:
        return frozenset(self._markers.values()) - self.vocab.unknown

    @functools.cached_property
    def lexicon(self) -> LLTokenizer:
        from .._loop.constraint import Lexicon

        return Lexicon(self.vocab).compile()

    def template(self, with_tools: bool) -> ChatTemplate:
        source = (self._tool_source if with_tools else None) or self.source
        if not source:
            raise TemplateError(
                "this model has no chat template; give it one with chat_template=, or pass text"
            )
        if source not in self._compiled:
            ids = {name: self.vocab.special[name] for name in ("bos", "eos", "pad", "sep", "mask")}
            ids["unk"] = min(self.vocab.unknown, default=None)
            special = {f"{name}_token": self.vocab.text(id) for name, id in ids.items() if id is not None}
            self._compiled[source] = ChatTemplate(source, Markers(self._markers), special)
        return self._compiled[source]

    def read(self, prompt: Prompt, first: bool = True) -> list[int] | Chat:
        """Checked tokens, or a chat still to be rendered. Unless `first`, they follow other tokens."""
        if isinstance(prompt, str):
            if not first:
                return self.vocab.following(prompt)
            tokens = self.vocab.tokenize(prompt, True, True)
            if self.vocab.add_eos and tokens[-1:] == [self.vocab.special["eos"]]:
                del tokens[-1]  # it would tell the model that the text is over
            return tokens if prompt else []
        if isinstance(prompt, Mapping | bytes | bytearray | set) or not isinstance(prompt, Iterable):
            raise TypeError(
                f"a prompt is text, a list of token ids or a list of messages, not {type(prompt).__name__}"
            )
        items: list[Any] = prompt.tolist() if isinstance(prompt, np.ndarray) else list(prompt)
        if items and isinstance(items[0], Mapping):
            return Chat(self, items)
        return self.vocab.check_all(items)

    def encode(self, pieces: Pieces) -> list[int]:
        """The template's markers become control tokens, and nothing else can."""
        tokens: list[int] = []
        for text, marker in pieces:
            control = None if marker is None else self._markers[marker]
            if tokens and tokens[-1] in self.vocab.strip_after:
                text = text.lstrip()
            if control in self.vocab.strip_before:
                text = text.rstrip()
            tokens += self.vocab.plain(text, self._reserved) if text else ()
            tokens += () if control is None else (control,)
        return tokens


class Chat:
    """Checked messages, with their tools and template variables. Raises `TemplateError`."""

    def __init__(self, prompts: Prompts, messages: Iterable[Message]) -> None:
        self._prompts = prompts
        self._messages = conversation(messages)
        self.tools: list[dict[str, Any]] = []
        self._variables: Mapping[str, Any] | None = None

    def offer(self, given: Iterable[tools.Tool] | None, variables: Mapping[str, Any] | None) -> Chat:
        self.tools, self._variables = tools.definitions(given or ()), variables
        if self.tools:
            self.template.check_shows_tools()
        return self

    @property
    def template(self) -> ChatTemplate:
        return self._prompts.template(bool(self.tools))

    def tokens(self, messages: list[dict[str, Any]] | None = None) -> list[int]:
        pieces = self.template.render(messages or self._messages, self.tools or None, self._variables)
        tokens, vocab = self._prompts.encode(pieces), self._prompts.vocab
        bos = vocab.special["bos"]
        return [bos, *tokens] if vocab.add_bos and bos is not None and tokens[:1] != [bos] else tokens

    def following(self) -> list[int]:
        """The tokens that end an open reply, and add these messages after it."""
        return self._prompts.encode(self.template.render_following(self._messages))

    def shifted(self, room: int) -> tuple[list[int], int]:
        """The tokens, without the oldest turns if they exceed `room`, and the length of the system prompt."""
        messages = self._messages
        head = next(
            (i for i, m in enumerate(messages) if m["role"] not in ("system", "developer")), len(messages)
        )
        cuts = [head] + [i for i, message in enumerate(messages) if i > head and message["role"] == "user"]
        from_cut = functools.cache(lambda cut: self.tokens(messages[:head] + messages[cut:]))
        tokens = from_cut(head)
        if len(tokens) > room:
            # In whole strides, so that the next turns drop the same ones, and find the rest in the cache.
            stride = max(1, room // 2)
            target = len(tokens) - stride * -((room - len(tokens)) // stride)
            index = bisect.bisect_left(cuts, True, key=lambda cut: len(from_cut(cut)) <= target)
            tokens = from_cut(cuts[min(index, len(cuts) - 1)])
        return tokens, common_prefix(
            tokens, self.tokens([*messages[:head], {"role": "user", "content": "\x01"}])
        )
