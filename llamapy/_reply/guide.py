"""Steers one reply while it is sampled: which tokens may come next, and which must.

A constrained reply follows one grammar from its start. Any other is free until a call opens, follows the
calls' grammar to their end, and is then free again.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from .._grammar.constraint import Constraint, Grammar, Lexicon
from .._util.errors import GrammarError
from .parser import ReplyParser, Syntax


@dataclass(frozen=True)
class Guidance:
    """The grammars that steer one request's replies.

    With `forces`, tokens that are the only choice are added without being sampled.
    """

    lexicon: Lexicon
    syntax: Syntax
    forces: bool
    whole: Grammar | None = None
    prefill: str = ""  # the start of `whole`'s text, which is in the prompt
    on_opening: Grammar | None = None
    after_budget: Grammar | None = None  # in place of `on_opening`, once no thought is allowed
    reasoning_budget: int | None = None
    relaxed_tools: frozenset[str] = frozenset()  # whose calls may fit the grammar, and not their parameters


class Guide:
    """Parses one reply of up to `max_tokens`, and steers it by what it has seen. Raises `GrammarError`.

    It starts after `opening`, the tokens that the reply must begin with. Its owner takes the reply from
    `parser`, and closes that.
    """

    def __init__(self, guidance: Guidance, max_tokens: float = math.inf) -> None:
        self._guidance, self._lexicon = guidance, guidance.lexicon
        self._tokens_left = max_tokens
        self.constraint: Constraint | None = None
        if guidance.whole:
            self.constraint = guidance.whole.start(self._lexicon.tokenize(guidance.prefill.encode()))
            if not self.constraint:
                raise GrammarError(f"the prefill {guidance.prefill[:80]!r} does not fit the constraint")
        self.complete = self.constraint is not None and self.constraint.complete  # the reply has ended
        self._n_thought = 0
        self._is_closing = False  # this thought's closer is on its way
        self._queue: deque[int] = deque()
        self.parser = ReplyParser(guidance.syntax)
        self.opening = self.advance(None)

    def mask(self) -> bytes | None:
        """Return one bit for each token that may come next, or None if any may."""
        if self._queue:
            return self._lexicon.only(self._queue[0])
        return self.constraint.mask() if self.constraint else None

    def n_free(self, most: int) -> int:
        """Say how many tokens, from 1 to `most`, may be sampled before the guide must see them.

        That holds only until the text has one of the syntax's `markers`.
        """
        if self.constraint or self._queue or not self.parser.waits_for_marker:
            return 1
        budget = self._guidance.reasoning_budget
        if budget is not None and self.parser.in_thought:
            return max(1, min(most, budget - self._n_thought))
        return most

    def advance(self, token: int | None) -> list[int]:
        """Go past a sampled token, and past those that must come next, which are returned."""
        if token is not None:
            self._pass([token])
        forced: list[int] = []
        while not self.complete and self._tokens_left:
            self._react(self.parser)
            if not self._guidance.forces:
                break
            more = list(self._queue) if self._queue else self.constraint and self.constraint.forced()
            if not more:
                break
            more = more[: int(min(len(more), self._tokens_left))]
            self._pass(more)
            forced += more
        return forced

    def _pass(self, tokens: list[int]) -> None:
        if self.constraint and self.constraint.consume(tokens):
            self.constraint = None
            self.complete = self._guidance.whole is not None
        parser = self.parser
        self._tokens_left -= len(tokens)
        for token in tokens:
            if self._queue:
                self._queue.popleft()
            self._n_thought += parser.in_thought
            parser.feed(self._lexicon.pieces[token], token)
            self._is_closing = self._is_closing and parser.in_thought
        has_its_call = not self._guidance.syntax.parallel_calls and parser.n_calls and not self.constraint
        if has_its_call or parser.stopped:
            self.complete = True

    def _react(self, parser: ReplyParser) -> None:
        guidance = self._guidance
        budget = guidance.reasoning_budget
        is_spent = budget is not None and self._n_thought >= budget
        opening = parser.take_opening()
        if opening is None and not is_spent:
            return
        grammar = guidance.after_budget if is_spent and guidance.after_budget else guidance.on_opening
        if opening is not None and grammar and not self.constraint:
            self.constraint = grammar.start(self._tokens(self._respaced(opening), parser.half_character))
            if self.constraint and self.constraint.complete:
                self.constraint = None
        in_call = self.constraint is not None and not guidance.whole
        if is_spent and parser.in_thought and not (self._is_closing or in_call or parser.half_character):
            self._close_thought()

    def _close_thought(self) -> None:
        form = self._guidance.syntax.form
        assert form.thought
        closer = form.thought.closer
        if form.separator and form.text_openers and not self._guidance.syntax.tools:
            closer += form.text_openers[0]  # or the next message could be a thought again
        self._queue.extend(self._tokens(closer))
        self._is_closing = True

    def _respaced(self, text: str) -> str:
        """Give the start of a section the template's white space, since one token can hold other."""
        bare = "".join(text.split())
        for form in self._guidance.syntax.form.calls:
            ends = [index + 1 for index, character in enumerate(form.opening) if not character.isspace()]
            if bare and "".join(form.opening.split()).startswith(bare):
                end = ends[len(bare) - 1]
                if text[-1].isspace():
                    end = len(form.opening) - len(form.opening[end:].lstrip())
                return form.opening[:end]
        return text

    def _tokens(self, text: str, rest: bytes = b"") -> list[int]:
        tokens: list[int] = []
        for part in [*self._guidance.syntax.form.symbols.split(text), rest]:
            if isinstance(part, int):
                tokens.append(part)
            else:
                tokens += self._lexicon.tokenize(part.encode() if isinstance(part, str) else part)
        return tokens
