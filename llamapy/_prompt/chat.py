"""A conversation on its way through a model's template."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._grammar.form import Format
from .._reply.parser import Place
from .._safe.spans import Medium, text_tokens
from .._util.errors import TemplateError
from .._util.prefixes import common_prefix
from .._util.wording import worded
from . import tools
from .encoder import Encoder
from .formats import probes
from .formats.learn_thinking import Effort
from .media.parts import SLOT
from .messages import Message, Messages, calls_of, conversation, reasoning_of, text_of
from .template import Pieces

_HERE = "zqxhere"  # marks the place at which a rendering is cut
_PROMPT_TAIL = 48  # tokens, enough to hold what opens or closes a thought


class Fitted(NamedTuple):
    """A prompt's tokens.

    If the context shifts, it keeps the first `n_keep`, and `n_dropped` messages are gone.
    """

    tokens: list[int]
    n_keep: int | None = None
    n_dropped: int = 0


class Chat:
    """Checked messages, with their tools and template variables. Raises `TemplateError`."""

    def __init__(self, encoder: Encoder, messages: Iterable[Message]) -> None:
        self._encoder = encoder
        self._media: list[Medium] = []
        self._messages = conversation(messages, self._media)
        self.tools: list[dict[str, Any]] = []
        self._variables: Mapping[str, Any] = {}
        self._continues = False
        self.reasoning_budget: int | None = None  # what the effort comes to, where the template cannot ask

    def offer(
        self,
        given: Iterable[tools.Tool] | None,
        variables: Mapping[str, Any] | None,
        prefill: bool = False,
        effort: Effort | None = None,
    ) -> Chat:
        if not isinstance(variables, Mapping | None):
            raise TypeError(worded("`template_vars` must be a mapping, not {}", type(variables).__name__))
        self.tools, self._variables = tools.definitions(given or ()), variables or {}
        if effort or variables:
            thinking = self._encoder.dialect(bool(self.tools)).thinking
            self._variables = thinking.variables(effort, self._variables)
            self.reasoning_budget = thinking.budget(effort)
        last = self._messages[-1]
        if prefill and (last["role"] != "assistant" or calls_of(last) or len(self._messages) < 2):
            raise ValueError(
                worded("`prefill` needs messages that end in one of the assistant's, with no tool calls")
            )
        if prefill and SLOT.search(text_of(last["content"])):
            raise ValueError(worded("`prefill` cannot continue a message that has an image or audio"))
        self._continues = prefill and bool(text_of(last["content"]) or reasoning_of(last))
        if prefill and not self._continues:
            self._messages.pop()
        return self

    @property
    def form(self) -> Format:
        return self._encoder.dialect(bool(self.tools)).learned.form

    @property
    def texts(self) -> list[str]:
        """The text of each message that every template keeps whole."""
        kept = (each for each in self._messages if each["role"] != "assistant")
        return [SLOT.sub("", text_of(each["content"])) for each in kept]

    @property
    def prefill(self) -> str:
        """The text that the reply continues."""
        return text_of(self._messages[-1]["content"]) if self._continues else ""

    def start_of_reply(self, tokens: list[int]) -> Place:
        if self._continues:
            return "text" if self.prefill else "thought"
        return self._place_after(tokens)

    def _place_after(self, tokens: list[int]) -> Place:
        """Find where a reply starts after these tokens. A template can open a thought, or close one."""
        form = self.form
        symbols, vocab = form.symbols.by_token, self._encoder.vocab
        pieces = (
            symbols.get(token) or vocab.piece(token).decode(errors="replace")
            for token in text_tokens(tokens[-_PROMPT_TAIL:])
        )
        tail = _bare("".join(pieces))
        if form.thought and not form.separator and tail.endswith(_bare(form.thought.closer)):
            return "answer"
        if form.thought and tail.endswith(_bare(form.thought.opener)):
            return "thought"
        return "header"

    def tokens(self, messages: Messages | None = None) -> list[int]:
        """Return the prompt for the assistant's reply."""
        messages = messages or self._messages
        if not self._continues:
            return self._encoded(self._render(messages))
        return self._in_text(messages) if self.prefill else self._in_thought(messages)

    def transcript(self) -> list[int]:
        """Return the conversation alone, with no turn opened after it."""
        return self._encoded(self._render(self._messages, add_generation_prompt=False))

    def following(self) -> list[int]:
        """Return the tokens that end an open reply, and add these messages after it."""
        pieces = self._render([probes.ASKING, {"role": "assistant", "content": _HERE}, *self._messages])
        index = _find(pieces)[0]
        text, marker = pieces[index]
        return self._encoder.encode([(text.partition(_HERE)[2], marker), *pieces[index + 1 :]], self._media)

    def _render(self, messages: Messages, **variables: Any) -> Pieces:
        dialect = self._encoder.dialect(bool(self.tools))
        return dialect.render(messages, self.tools, {**self._variables, **variables})

    def _in_text(self, messages: Messages) -> list[int]:
        continued = messages[-1] | {"content": self.prefill + _HERE}
        pieces = self._render([*messages[:-1], continued], add_generation_prompt=False)
        index = _find(pieces)[-1]
        return self._encoded([*pieces[:index], (pieces[index][0].rpartition(_HERE)[0], None)])

    def _in_thought(self, messages: Messages) -> list[int]:
        """Make a prompt that ends inside a thought.

        Many templates write no reasoning, so it follows the ordinary prompt.
        """
        form, tokens = self.form, self._encoded(self._render(messages[:-1]))
        place = self._place_after(tokens)
        if place == "answer" or not form.thought:
            raise ValueError("the reasoning cannot be continued, since the chat template has turned it off")
        opener = form.thought.opener if place == "header" else ""
        for part in form.symbols.split(opener + reasoning_of(messages[-1])):
            tokens += [part] if isinstance(part, int) else self._encoder.following(part)
        return tokens

    def _encoded(self, pieces: Pieces) -> list[int]:
        tokens, vocab = self._encoder.encode(pieces, self._media), self._encoder.vocab
        bos = vocab.special["bos"]
        return [bos, *tokens] if vocab.add_bos and bos is not None and tokens[:1] != [bos] else tokens

    def shifted(self, room: int) -> Fitted:
        """Return the prompt, without the oldest turns if it exceeds `room`.

        When only the last request is left, the oldest rounds of calls after it go, each with its results.
        """
        messages = self._messages
        roles = [message["role"] for message in messages]
        head = next((i for i, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
        turns = [head] + [i for i, role in enumerate(roles) if i > head and role == "user"]
        request = turns[-1]
        rounds = [
            i for i in range(request + 2, len(roles)) if roles[i - 1] == "tool" and calls_of(messages[i])
        ]
        cuts = turns + rounds

        @functools.cache
        def from_cut(cut: int) -> list[int]:
            kept = messages[request : request + 1] if cut > request else []
            return self.tokens(messages[:head] + kept + messages[cut:])

        cut, tokens = head, from_cut(head)
        if len(tokens) > room:
            # In whole strides, so that the next turns drop the same ones, and find the rest in the cache.
            stride = max(1, room // 2)
            excess = len(tokens) - room
            n_strides = math.ceil(excess / stride)
            target = len(tokens) - n_strides * stride
            index = bisect.bisect_left(cuts, True, key=lambda cut: len(from_cut(cut)) <= target)
            # The last request's own rounds of calls go only if they must.
            if index >= len(turns) and len(from_cut(request)) <= room:
                index = len(turns) - 1
            cut = cuts[min(index, len(cuts) - 1)]
            tokens = from_cut(cut)
        system = self._encoded(self._render([*messages[:head], {"role": "user", "content": "\x01"}]))
        return Fitted(tokens, common_prefix(tokens, system), cut - head - (cut > request))


def _bare(text: str) -> str:
    return "".join(text.split())


def _find(pieces: Pieces) -> list[int]:
    found = [index for index, (text, _) in enumerate(pieces) if _HERE in text]
    if not found:
        raise TemplateError("the chat template leaves out the assistant's replies")
    return found
