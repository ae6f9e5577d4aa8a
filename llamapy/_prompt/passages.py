"""Texts as an embedder's tokens, and queries with documents as a cross-encoder's."""

from __future__ import annotations

import re
from collections.abc import Iterable

from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import ContextFullError, TemplateError
from .._util.options import text, texts
from .._util.wording import worded
from .encoder import Encoder
from .lengths import enough_of

_SLOT = re.compile(r"\{(query|document)\}")


class Passages:
    """Tokenizes texts to embed or rank, each text or query after the model's `prompt`. Markers stay text.

    The methods raise `ContextFullError` past `limit` tokens, or `truncate` at `cut_at`.
    """

    def __init__(self, vocab: VocabHandle, limit: int, cut_at: int, prompt: str) -> None:
        self._vocab, self._limit, self._cut_at, self._prompt = vocab, limit, cut_at, prompt

    def single(self, given: str | Iterable[str], truncate: bool) -> list[list[int]]:
        whole = (self._tokens(self._prompt + each) for each in texts("a text", given))
        return [self._cut(tokens, index, truncate) for index, tokens in enumerate(whole)]

    def pairs(
        self, query: str, documents: str | Iterable[str], truncate: bool
    ) -> tuple[list[list[int]], int]:
        """Tokenize each pair, and say where its document starts. Only documents are truncated."""
        first = self._query(self._prompt + text("the query", query))
        limit = self._cut_at if truncate else self._limit
        if len(first) + 2 > limit:
            raise ContextFullError(f"the query has {len(first)} tokens, but a pair may have {limit}")
        whole = (first + self._document(each) for each in texts("a document", documents))
        return [self._cut(tokens, index, truncate) for index, tokens in enumerate(whole)], len(first)

    def _tokens(self, passage: str) -> list[int]:
        return self._vocab.tokenize(enough_of(self._vocab, passage, self._limit), True, False)

    def _query(self, query: str) -> list[int]:
        tokens, sep = self._tokens(query), self._vocab.special["sep"]
        if self._vocab.type != "wpm" and self._vocab.add_sep and sep is not None:
            tokens.append(sep)  # RoBERTa doubles it
        return tokens

    def _document(self, document: str) -> list[int]:
        tokens = self._tokens(document)
        return tokens[1:] if tokens[:1] == [self._vocab.special["bos"]] else tokens

    def _cut(self, tokens: list[int], index: int, truncate: bool) -> list[int]:
        if len(tokens) <= (self._cut_at if truncate else self._limit):
            return tokens
        if not truncate:
            raise _too_long(index, len(tokens), self._limit)
        ending = tokens[-1:] if tokens[-1] in self._vocab.control else []
        return tokens[: self._cut_at - len(ending)] + ending


def _too_long(index: int, n_tokens: int, limit: int) -> ContextFullError:
    """Make the error for a long text.

    A far longer text is not tokenized to its end, so the count is then a lower bound.
    """
    count = f"{n_tokens}{' or more' if n_tokens > 2 * limit else ''}"
    return ContextFullError(
        worded("text {} has {} tokens, but the limit is {}; `truncate=True` cuts it", index, count, limit)
    )


class PromptedPairs:
    """Tokenizes pairs for a reranker that is a language model.

    Its template asks whether a {document} answers a {query}, and only that can write a marker. The limits
    are as for `Passages`.
    """

    def __init__(self, vocab: VocabHandle, template: str, limit: int, cut_at: int) -> None:
        if set(_SLOT.findall(template)) != {"query", "document"}:
            raise TemplateError("this reranker's template lacks {query} or {document}")
        self._vocab, self._limit, self._cut_at = vocab, limit, cut_at
        self._encoder = Encoder(vocab, {}, template)
        self._pieces = self._encoder.pieces_of(template)

    def pairs(self, query: str, documents: str | Iterable[str], truncate: bool) -> list[list[int]]:
        limit = self._cut_at if truncate else self._limit
        query = enough_of(self._vocab, text("the query", query), limit)
        if (n_fixed := len(self._filled(query, ""))) >= limit:
            raise ContextFullError(
                f"the query has {n_fixed} tokens with its template, but a pair may have {limit}"
            )
        found = []
        for index, whole in enumerate(texts("a document", documents)):
            document = enough_of(self._vocab, whole, limit)
            while len(tokens := self._filled(query, document)) > limit:
                if not truncate:
                    raise _too_long(index, len(tokens), limit)
                # The end of the template stays, since the answer is read there.
                kept = self._vocab.tokenize(document, False, False)[: limit - len(tokens)]
                document = document[: min(len(self._vocab.detokenize(kept, False)), len(document) - 1)]
            found.append(tokens)
        return found

    def _filled(self, query: str, document: str) -> list[int]:
        values = {"query": query, "document": document}
        pieces = [(_SLOT.sub(lambda slot: values[slot[1]], part), marker) for part, marker in self._pieces]
        bos = self._vocab.special["bos"]
        tokens = self._encoder.encode(pieces)
        return [bos, *tokens] if self._vocab.add_bos and bos is not None and tokens[:1] != [bos] else tokens
