"""A conversation on its way through a model's template."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from .._tokens import common_prefix
from . import tools
from .encoder import Encoder
from .template import ChatTemplate, Message, Pieces, conversation


class Chat:
    """Checked messages, with their tools and template variables. Raises `TemplateError`."""

    def __init__(self, encoder: Encoder, messages: Iterable[Message]) -> None:
        self._encoder = encoder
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
        return self._encoder.template(bool(self.tools))

    def tokens(self, messages: list[dict[str, Any]] | None = None) -> list[int]:
        """The prompt for the assistant's reply."""
        return self._encoded(
            self.template.render(messages or self._messages, self.tools or None, self._variables)
        )

    def transcript(self) -> list[int]:
        """The conversation alone, with no turn opened after it."""
        return self._encoded(self.template.render(self._messages, variables={"add_generation_prompt": False}))

    def _encoded(self, pieces: Pieces) -> list[int]:
        tokens, vocab = self._encoder.encode(pieces), self._encoder.vocab
        bos = vocab.special["bos"]
        return [bos, *tokens] if vocab.add_bos and bos is not None and tokens[:1] != [bos] else tokens

    def following(self) -> list[int]:
        """The tokens that end an open reply, and add these messages after it."""
        return self._encoder.encode(self.template.render_following(self._messages))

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
