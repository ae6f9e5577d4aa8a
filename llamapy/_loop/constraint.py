"""Keeps a reply inside a grammar, with llguidance."""

from __future__ import annotations

import re

import llguidance

from .._errors import GrammarError
from .._safe.vocab import VocabHandle

_SPECIAL = b"\xff"  # marks a token that no text in a grammar can match


class Lexicon:
    """A vocabulary as llguidance wants it. Slow to build, so a model keeps one."""

    def __init__(self, vocab: VocabHandle) -> None:
        if not vocab.eog:
            raise GrammarError("this model has no token that ends a generation, which a constraint needs")
        self._vocab = vocab
        special = vocab.control | vocab.unknown | vocab.eog
        pieces = map(vocab.piece, range(vocab.n_tokens))
        self.tokens = [_SPECIAL + piece if token in special else piece for token, piece in enumerate(pieces)]
        self.eos_token_id, self.bos_token_id = min(vocab.eog), None

    def __call__(self, data: bytes) -> list[int]:
        return self._vocab.continuation(data)

    def compile(self) -> llguidance.LLTokenizer:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=sorted(self._vocab.eog))


class Constraint:
    """One reply's place in a grammar. Every method can raise `GrammarError`."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, grammar: str) -> None:
        limits = llguidance.LLParserLimits(
            max_items_in_row=50_000, step_max_items=2_000_000, verbose_errors=False
        )
        self._matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        self._check()
        if warnings := self._matcher.get_grammar_warnings():
            raise GrammarError(f"the constraint cannot be enforced: {'; '.join(warnings)}")

    def _check(self) -> None:
        if self._matcher.is_error():
            # The message goes on to quote the generated grammar, which the user never saw.
            reason = self._matcher.get_error().partition("\n<non-verbose/>")[0]
            words = re.sub(r"(?m)^at \d+\(\d+\): |^ *\d+ \|.*|^ *\^+$", "", reason).split()
            raise GrammarError(f"the constraint cannot be enforced: {' '.join(words)[:1000]}")

    def mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """Accept and return the tokens that must come next."""
        tokens = [] if self.complete else self._matcher.compute_ff_tokens()
        if tokens:
            self._matcher.consume_tokens(tokens)
        self._check()
        return tokens

    @property
    def complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()
