"""Texts as an embedder's tokens, and queries with documents as a cross-encoder's."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from .._safe.tokenizer.vocab import VocabHandle
from .._util.errors import ContextFullError, TemplateError
from .._util.options import text, texts
from .._util.wording import worded
from .encoder import Encoder
from .lengths import enough_of

_SLOT = re.compile(r"\{(query|document)\}")


class Lengths(NamedTuple):
    """What becomes of a long text. Past `limit` tokens it is refused, unless it is cut at `cut_at`.

    `truncate` can also be the most tokens of the text itself, without its prompt, query and markers.
    """

    limit: int
    cut_at: int
    truncate: bool | int

    def most(self, n_fixed: int) -> int:
        """Return the most tokens in all, given those that are not the text's own."""
        if isinstance(self.truncate, bool):
            return self.cut_at if self.truncate else self.limit
        return min(self.limit, n_fixed + self.truncate)

    def check_cut(self, index: int, n_tokens: int) -> None:
        """Raise `ContextFullError` unless a text may be cut. A far longer one is counted only in part."""
        if not self.truncate:
            count = f"{n_tokens}{' or more' if n_tokens > 2 * self.limit else ''}"
            words = "text {} has {} tokens, but the limit is {}; `truncate=True` cuts it to {}"
            raise ContextFullError(worded(words, index, count, self.limit, self.cut_at))


class Passages:
    """Tokenizes texts to embed or rank, each text or query after a `prompt`. Markers stay text."""

    def __init__(self, vocab: VocabHandle, lengths: Lengths, prompt: str) -> None:
        self._vocab, self._lengths, self._prompt = vocab, lengths, prompt

    def single(self, given: str | Iterable[str]) -> list[list[int]]:
        most = self._most("prompt", len(self._tokens(self._prompt)))
        whole = (self._tokens(self._prompt + each) for each in texts("text", given))
        return [self._cut(tokens, index, most) for index, tokens in enumerate(whole)]

    def prompt_length(self) -> int:
        """Count the tokens that come before a text's own, if there is a prompt."""
        tokens = self._tokens(self._prompt) if self._prompt else []
        return len(tokens) - len(self._ending(tokens))

    def pairs(self, query: str, documents: str | Iterable[str]) -> tuple[list[list[int]], int]:
        """Tokenize each pair, and say where its document starts. Only documents are truncated."""
        first = self._query(self._prompt + text("the query", query))
        most = self._most("query", len(first) + len(self._document("")))
        whole = (first + self._document(each) for each in texts("document", documents))
        return [self._cut(tokens, index, most) for index, tokens in enumerate(whole)], len(first)

    def _most(self, fixed: str, n_fixed: int) -> int:
        if n_fixed >= (most := self._lengths.most(n_fixed)):
            raise ContextFullError(f"the {fixed} has {n_fixed} tokens, but with a text it may have {most}")
        return most

    def _tokens(self, passage: str) -> list[int]:
        return self._vocab.tokenize(enough_of(self._vocab, passage, self._lengths.limit), True, False)

    def _query(self, query: str) -> list[int]:
        tokens, sep = self._tokens(query), self._vocab.special["sep"]
        if self._vocab.type != "wpm" and self._vocab.add_sep and sep is not None:
            tokens.append(sep)  # RoBERTa doubles it
        return tokens

    def _document(self, document: str) -> list[int]:
        tokens = self._tokens(document)
        return tokens[1:] if tokens[:1] == [self._vocab.special["bos"]] else tokens

    def _ending(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens[-1:] if token in self._vocab.control]

    def _cut(self, tokens: list[int], index: int, most: int) -> list[int]:
        if len(tokens) <= most:
            return tokens
        self._lengths.check_cut(index, len(tokens))
        ending = self._ending(tokens)
        return tokens[: most - len(ending)] + ending


class PromptedPairs:
    """Tokenizes pairs for a reranker that is a language model.

    Its template asks whether a {document} answers a {query}, and only that can write a marker.
    """

    def __init__(self, vocab: VocabHandle, template: str) -> None:
        if set(_SLOT.findall(template)) != {"query", "document"}:
            raise TemplateError("this reranker's template lacks {query} or {document}")
        self._vocab, self._encoder = vocab, Encoder(vocab, {}, template)
        self._pieces = self._encoder.pieces_of(template)

    def pairs(self, query: str, documents: str | Iterable[str], lengths: Lengths) -> list[list[int]]:
        query = enough_of(self._vocab, text("the query", query), lengths.limit)
        n_fixed = len(self._filled(query, ""))
        if n_fixed >= (limit := lengths.most(n_fixed)):
            raise ContextFullError(
                f"the query has {n_fixed} tokens with its template, but a pair may have {limit}"
            )
        found = []
        for index, whole in enumerate(texts("document", documents)):
            document = enough_of(self._vocab, whole, limit)
            while len(tokens := self._filled(query, document)) > limit:
                lengths.check_cut(index, len(tokens))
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
