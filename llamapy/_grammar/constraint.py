"""Keeps a reply inside a grammar, with llguidance, which is loaded only by those who use it."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from .._util import host
from .._util.errors import GrammarError

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

OLDEST_LLGUIDANCE = "1.9"  # as in pyproject.toml

# These bound the work of one step. A request that passes one fails alone.
MAX_ALTERNATIVES = 50_000  # that are open at one point of a reply
MAX_STEP_ITEMS = 2_000_000  # of the parser's, for one token
MAX_STATES = 250_000  # of the lexer. Each byte of forced text can take one.

_SPECIAL = b"\xff"  # marks a token that no text in a grammar can match
_CACHED_GRAMMARS = 8
_IN_OUR_WORDS = {
    r"Current row has \d+ items": f"more than {MAX_ALTERNATIVES:,} alternatives are open at once",
    r"[Tt]oo many items": f"one token takes more than {MAX_STEP_ITEMS:,} steps of parsing",
    r"symbols\.len\(\)|grammar size|too big": "it is too large: the limit is about 65,000 rules",
    r"[Tt]oo many (expressions|states)|fuel|lexer error|Lexer error|panic": (
        f"it is too complex, or forces too long a text: the limit is {MAX_STATES:,} states"
    ),
}


class Lexicon:
    """A vocabulary as llguidance wants it. Slow to build, so a model keeps one. Raises `GrammarError`."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        special: Collection[int],
        ends: Collection[int],
        tokenize: Callable[[bytes], list[int]],
    ) -> None:
        llguidance = _llguidance()
        if not ends:
            raise GrammarError("this model has no token that ends a generation, which a constraint needs")
        marked = [_SPECIAL + piece if token in special else piece for token, piece in enumerate(pieces)]
        wrapper = llguidance.TokenizerWrapper(_Tokenizer(marked, min(ends), tokenize))
        self.tokenizer = llguidance.LLTokenizer(wrapper, eos_token=sorted(ends))
        # Agents send the same tools on each turn, and a batch the same schema in each row.
        self.compile = functools.lru_cache(_CACHED_GRAMMARS)(functools.partial(Grammar, self.tokenizer))
        self.pieces, self._tokenize = pieces, tokenize

    def tokenize(self, data: bytes) -> list[int]:
        """Return plain tokens for these bytes, in the middle of a text."""
        return self._tokenize(data) if data else []

    def only(self, token: int) -> bytes:
        """Return a mask that allows one token."""
        return (1 << token).to_bytes((len(self.pieces) + 31) // 32 * 4, "little")


class _Tokenizer:
    def __init__(self, tokens: list[bytes], end: int, tokenize: Callable[[bytes], list[int]]) -> None:
        self.tokens, self._tokenize = tokens, tokenize
        self.eos_token_id, self.bos_token_id = end, None

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenize(data)


class Grammar:
    """A compiled grammar, which never changes. Raises `GrammarError`.

    It allows what any of `larks` does. Alternatives that begin alike but are cut into other lexemes cannot
    share one, since the lexer always takes the longest.

    With `ends_early`, a text is complete as soon as it could be. What the grammar allows after that is only
    there for a last token that runs on, such as `}}` with a line break.
    """

    def __init__(self, tokenizer: LLTokenizer, *larks: str, ends_early: bool = False) -> None:
        self._ends_early, self._n_vocab = ends_early, tokenizer.vocab_size
        self._matchers = [
            _llguidance().LLMatcher(tokenizer, lark, log_level=0, limits=_limits()) for lark in larks
        ]
        for matcher in self._matchers:
            _check(matcher)
            if warnings := matcher.get_grammar_warnings():
                raise GrammarError(f"the constraint cannot be enforced: {'; '.join(warnings)}")

    def start(self, tokens: Sequence[int] = ()) -> Constraint | None:
        """Return a reply's place after these tokens, or None if it cannot begin with them."""
        matchers = [matcher.deep_copy() for matcher in self._matchers]
        alive = [matcher for matcher in matchers if not tokens or matcher.consume_tokens(list(tokens))]
        return Constraint(alive, self._ends_early, self._n_vocab) if alive else None


class Constraint:
    """One reply's place in a grammar. Its methods raise `GrammarError`."""

    def __init__(self, matchers: list[LLMatcher], ends_early: bool, n_vocab: int) -> None:
        self._ends_early, self.n_vocab = ends_early, n_vocab
        self._matcher, *self._others = matchers
        self._prepared: bytes | None = None

    def mask(self) -> bytes:
        """Return one bit for each token that may come next."""
        mask = self._prepared or self._matcher.compute_bitmask()
        _check(self._matcher)
        for other in self._others:
            mask = (
                np.frombuffer(mask, np.uint8) | np.frombuffer(other.compute_bitmask(), np.uint8)
            ).tobytes()
        return mask

    def consume(self, tokens: list[int]) -> bool:
        """Move on past these tokens, and return whether the text is then complete."""
        self._prepared = None
        if self._others:
            self._others = [other for other in self._others if other.consume_tokens(tokens)]
        if not self._matcher.consume_tokens(tokens):
            self._matcher = self._others.pop() if self._others else self._matcher
            _check(self._matcher)
        return self.complete

    def forced(self) -> list[int]:
        """Return the tokens that must come next."""
        return [] if self._others else self._matcher.compute_ff_tokens()  # `mask` reports any failure

    @property
    def complete(self) -> bool:
        """Whether nothing more can follow."""
        if self._ends_early:
            return self._matcher.is_accepting()
        return self._matcher.is_stopped() and not self._others


def prepare_masks(constraints: Sequence[Constraint]) -> None:
    """Work out their next masks in parallel.

    Each one's `mask` then returns its own, or raises its failure.
    """
    if not constraints:
        return
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

    rows = allocate_token_bitmask(len(constraints), constraints[0].n_vocab)
    fill_next_token_bitmask_par(
        _executor(), [(each._matcher, row) for row, each in enumerate(constraints)], rows
    )
    for each, row in zip(constraints, rows, strict=True):
        each._prepared = row.tobytes()


@functools.cache
def _executor() -> LLExecutor:
    executor: LLExecutor = _llguidance().LLExecutor(num_threads=host.cores())
    return executor


def compile_error(lark: str) -> str | None:
    """Say why a grammar is refused under any vocabulary, if it is."""
    refused, messages = _llguidance().LLMatcher.validate_grammar_with_warnings(lark, limits=_limits())
    return _reason(messages[0]) if refused or messages else None


def _limits() -> LLParserLimits:
    limits: LLParserLimits = _llguidance().LLParserLimits(
        max_items_in_row=MAX_ALTERNATIVES,
        step_max_items=MAX_STEP_ITEMS,
        max_lexer_states=MAX_STATES,
        verbose_errors=False,
    )
    return limits


@functools.cache
def _llguidance() -> ModuleType:
    """Import it, or raise `GrammarError` if another package has put an older one in its place."""
    import importlib.metadata

    import llguidance

    found = importlib.metadata.version("llguidance")
    if [int(part) for part in found.split(".")[:2]] < [int(part) for part in OLDEST_LLGUIDANCE.split(".")]:
        raise GrammarError(
            f"constraints and tools need llguidance {OLDEST_LLGUIDANCE} or later, but {found} is installed. "
            f'Run: pip install "llguidance>={OLDEST_LLGUIDANCE}"'
        )
    return llguidance


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise GrammarError(f"the constraint cannot be enforced: {_reason(matcher.get_error())}")


def _reason(message: str) -> str:
    # The message goes on to quote the generated grammar, which the user never saw.
    message = message.partition("\n<non-verbose/>")[0]
    message = re.sub(r"(?m)^at \d+\(\d+\): |^ *\d+ \|.*|^ *\^+$", "", message)
    first_line = message.partition("\n")[0]
    for pattern, ours in _IN_OUR_WORDS.items():
        if re.search(pattern, first_line):
            return ours
    return " ".join(message.split())[:1000]
