"""Refuses what cannot fit a context, after work in step with the context and not with the text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import ContextFullError

_SLICE = 2**14  # characters that are tokenized at a time
_CUT_ERROR = 32  # tokens that cutting a text may add to its count
_SURELY_CHEAP = 8  # characters for each token of the limit, up to which a text is just tokenized whole


def check_fits(n_tokens: int, limit: int, what: str = "prompt") -> None:
    if n_tokens > limit:
        message = f"the {what} has {n_tokens} tokens, but the context holds {limit}"
        raise ContextFullError(message, n_tokens=n_tokens, limit=limit)


def _counts(vocab: VocabHandle, texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield how many characters have been read, and the fewest tokens that they can have."""
    n_characters = n_tokens = 0
    for text in texts:
        for start in range(0, len(text), _SLICE):
            part = text[start : start + _SLICE]
            n_characters += len(part)
            n_tokens += max(0, len(vocab.tokenize(part, False, True)) - _CUT_ERROR)
            yield n_characters, n_tokens


def enough_of(vocab: VocabHandle, text: str, limit: int) -> str:
    """Return the text, or a start of it that already has more than `limit` tokens."""
    if len(text) <= _SLICE + _SURELY_CHEAP * limit:
        return text
    return text[: next((length for length, count in _counts(vocab, [text]) if count > limit), None)]


def refuse_if_far_too_long(vocab: VocabHandle, texts: Sequence[str], limit: int) -> None:
    """Refuse texts that are far too long, with an estimate of their length. Raises `ContextFullError`."""
    length = sum(map(len, texts))
    if length <= _SLICE + _SURELY_CHEAP * limit:
        return
    for n_characters, n_tokens in _counts(vocab, texts):
        if n_tokens > limit:
            about = n_tokens * length // n_characters
            message = f"the prompt has about {about} tokens, but the context holds {limit}"
            raise ContextFullError(message, n_tokens=about, limit=limit)
