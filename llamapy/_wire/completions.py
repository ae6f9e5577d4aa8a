"""OpenAI's /v1/completions: raw text or token ids, continued."""

from __future__ import annotations

import codecs
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from .base import MAX_CHOICES, Count, Event, ReplyWriter, TopCount, logprob_of
from .chat import Limit
from .choices import ChoicesRequest, ChoicesWriter
from .generation import Echo, Generate, Piece, ScoredToken, Started
from .refusal import Json, Refusal, unsupported


class CompletionRequest(ChoicesRequest):
    prompt: str | list[Count] | list[str] | list[list[Count]]
    max_tokens: Limit | None = None
    logprobs: TopCount | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int | None = None

    def generation(self) -> Generate:
        prompt: Any = self.prompt
        prompts = (
            prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        )
        if len(prompts) * self.n > MAX_CHOICES:
            raise Refusal(400, f"the prompts and n make over {MAX_CHOICES} choices, which is the limit")
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "it must be the same as n")
        if self.suffix and (self.echo or not isinstance(prompts[0], str)):
            raise unsupported("suffix", "it needs a prompt of text, and no echo")
        options = self.options(max_tokens=self.max_tokens, logprobs=self.logprobs)
        if self.max_tokens == -1:
            options["max_tokens"] = None
        return Generate(prompts, options, self.stream, self.n, {"max_tokens": 16}, self.echo, self.suffix)

    def writer(self, model: str) -> ReplyWriter:
        return _CompletionWriter(model, self)


class Offsets:
    """Where each token of a choice starts in its text."""

    def __init__(self, start: int = 0) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = start

    def of(self, token: ScoredToken) -> int:
        start = self._length
        self._length += len(self._decoder.decode(token.piece))
        return max(0, start)


class _CompletionWriter(ChoicesWriter):
    prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"
    nothing: ClassVar[Json] = {"text": ""}
    _request: CompletionRequest

    def begin(self, started: Started) -> Iterator[Event]:
        self._offsets: defaultdict[int, Offsets] = defaultdict(Offsets)
        written = [(echo.text, _echo_logprobs(echo)) for echo in started.echoes]  # once for all its choices
        self._echoes = dict(enumerate(echo for echo in written for _ in range(self._request.n)))
        return super().begin(started)

    def choice(self, piece: Piece) -> Json:
        text, before = self._echoes.pop(piece.index, ("", None))
        if before:
            self._offsets[piece.index] = Offsets(len(text))
        if self._request.logprobs is None:
            return {"text": text + piece.text, "logprobs": None}
        logprobs = text_logprobs(piece.tokens, self._offsets[piece.index])
        if before:
            logprobs = {key: before[key] + values for key, values in logprobs.items()}
        return {"text": text + piece.text, "logprobs": logprobs}


def _echo_logprobs(echo: Echo) -> Json:
    """Write the log-probabilities of an echoed prompt.

    A tokenizer can put a BOS or a space before the text.
    """
    spelled = b"".join(token.piece for token in echo.tokens).decode(errors="replace")
    return text_logprobs(echo.tokens, Offsets(len(echo.text) - len(spelled)))


def text_logprobs(tokens: list[ScoredToken], offsets: Offsets) -> Json:
    return {
        "tokens": list(map(_spelling, tokens)),
        "text_offset": list(map(offsets.of, tokens)),
        "token_logprobs": [None if token.logprob is None else logprob_of(token) for token in tokens],
        "top_logprobs": [None if token.logprob is None else _top(token) for token in tokens],
    }


def _spelling(token: ScoredToken) -> str:
    return token.piece.decode(errors="backslashreplace")


def _top(token: ScoredToken) -> dict[str, float]:
    """List a token's likeliest alternatives.

    The token itself is always among them. Of two with one spelling, the likelier stays.
    """
    top: dict[str, float] = {}
    for each in (*token.top, token):
        top.setdefault(_spelling(each), logprob_of(each))
    return top
