"""Text to tokens and back, with the checks that keep the tokenizer from ending the process."""

from __future__ import annotations

import ctypes
import re
import weakref
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from ... import native
from ..._util.errors import Error, LoadError
from ..._util.options import integer, text
from .. import process
from ..handle import borrow
from ..model import LOWERCASE_KEY, ModelHandle, constant_name
from . import marker_cuts
from .accents import AccentStripper
from .long_words import UNKNOWN_WORD, without_long_words

if TYPE_CHECKING:
    from ..._util.library import Pointer

MAX_TEXT = 2**24  # characters
MAX_RUN = 250_000  # characters in a row that are all white space, or none of them

# std::regex recurses for each character of a match, which spans at most two runs.
_STACK_PER_CHARACTER = 1024
_SHORT_TEXT = 128  # characters, which fit any thread's own stack
_LONG_TEXT = 2**14  # characters. A shorter one cannot hold enough markers to be slow.
_MIB = 2**20
# BERT drops these controls, which the engine takes for white space. The last is the engine's start of a word.
_FOR_WORDPIECE = str.maketrans({"\v": "", "\f": "", "\x85": "", "\u2581": UNKNOWN_WORD})

SPECIAL_TOKENS = ["bos", "eos", "eot", "sep", "nl", "pad", "mask"]
SPECIAL_TOKENS += ["fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep"]


def token_array(tokens: Sequence[int]) -> ctypes.Array[ctypes.c_int32]:
    array = (ctypes.c_int32 * len(tokens))()
    array[:] = list(tokens)
    return array


class VocabHandle:
    """A model's vocabulary. It borrows the weights: it works while any handle to them is open."""

    def __init__(self, model: ModelHandle) -> None:
        self._model = weakref.ref(model.pointer)
        self._vocab = native.llama_model_get_vocab(model.pointer)
        self._pieces: dict[int, bytes] = {}
        self.type = constant_name("LLAMA_VOCAB_TYPE_", native.llama_vocab_type(self.pointer))
        self.n_tokens = native.llama_vocab_n_tokens(self.pointer)
        self.add_bos = native.llama_vocab_get_add_bos(self.pointer)
        self.add_eos = native.llama_vocab_get_add_eos(self.pointer)
        self.add_sep = native.llama_vocab_get_add_sep(self.pointer)
        self.special: dict[str, int | None] = {}
        for name in SPECIAL_TOKENS:
            token = getattr(native, f"llama_vocab_{name}")(self.pointer) if self.type != "none" else -1
            self.special[name] = token if 0 <= token < self.n_tokens else None
        self.eog = self._find(0)
        self.control = self._find(native.LLAMA_TOKEN_ATTR_CONTROL)
        self.unknown = self._find(native.LLAMA_TOKEN_ATTR_UNKNOWN)
        self.added = self._find(native.LLAMA_TOKEN_ATTR_USER_DEFINED)  # parsed even without parse_special
        self.strip_before = self._find(native.LLAMA_TOKEN_ATTR_LSTRIP)
        self.strip_after = self._find(native.LLAMA_TOKEN_ATTR_RSTRIP)
        whole = map(self.text, self.added | self.control)
        self._strip_accents = AccentStripper(whole) if model.strips_accents else None
        if self.type == "wpm" and (model.metadata.get(LOWERCASE_KEY) == "false" or not model.strips_accents):
            self._check_keeps_letters()

    def _check_keeps_letters(self) -> None:
        capital, plain = (self.tokenize(letter, False, False) for letter in "Ée")
        if capital == plain and self.text(plain[0]).endswith("e"):
            raise LoadError(
                "this BERT tells capitals or accents apart, and this llama.cpp is too old to keep them. "
                "llamapy's default build, from source, does."
            )

    @property
    def pointer(self) -> Pointer[native.llama_vocab]:
        """A pointer that keeps the weights alive for as long as it is held. Raises `ClosedError`."""
        model = self._model()
        if model is None:
            process.raise_closed("model")
        return borrow(self._vocab, model)

    def _find(self, attributes: int) -> frozenset[int]:
        if self.type == "none":
            return frozenset()
        found = (ctypes.c_int32 * self.n_tokens)()
        return frozenset(found[: native.llamapy_find_tokens(self.pointer, attributes, found)])

    def check(self, token: object) -> int:
        """Check a token id. On one out of range, the engine throws, ignores it, or reads past an array."""
        return integer("a token id", token, 0, self.n_tokens - 1)

    def check_all(self, tokens: Iterable[object]) -> list[int]:
        if isinstance(tokens, str | bytes | bytearray):
            raise TypeError(f"token ids must be integers, not {type(tokens).__name__}")
        size = self.n_tokens
        return [t if type(t) is int and 0 <= t < size else self.check(t) for t in tokens]

    def find(self, wanted: int | str) -> int | None:
        """Return the token with this id or this whole spelling, if there is one."""
        tokens = self.tokenize(wanted, False, True) if isinstance(wanted, str) else [wanted]
        return tokens[0] if len(tokens) == 1 and 0 <= tokens[0] < self.n_tokens else None

    def tokenize(self, string: str, add_special: bool, parse_special: bool) -> list[int]:
        """Turn text into tokens. Raises `ValueError` past `MAX_TEXT` or `MAX_RUN`."""
        if isinstance(string, str) and len(string) > MAX_TEXT:
            raise ValueError(f"the text has {len(string):,} characters; the limit is {MAX_TEXT:,}")
        string = text("the text", string)
        if self.type == "none":
            raise Error("this model has no tokenizer")
        stack = self._stack_size(string)
        if self._strip_accents:
            string = self._strip_accents(string)
        if self.type == "wpm":
            string = without_long_words(string.translate(_FOR_WORDPIECE))
        elif self.type == "ugm":
            string = string.replace("\x85", " ")  # the only white space that its table leaves
        tokens = self._in_parts(string, parse_special, stack) if len(string) > _LONG_TEXT else None
        if tokens is None:
            tokens = self._at_once(string, add_special, parse_special, stack)
        elif add_special:
            frame = self._at_once("", True, False, 0)
            n_before = 1 if self.add_bos or self.type == "wpm" else 0
            tokens = frame[:n_before] + tokens + frame[n_before:]
        if add_special and self.add_bos and tokens[:2] == [self.special["bos"]] * 2:
            del tokens[0]  # the text brought its own
        return tokens

    def _at_once(self, string: str, add_special: bool, parse_special: bool, stack: int) -> list[int]:
        data = string.encode()
        count = -(len(data) + 8)
        while count < 0:  # a negative count is the room needed
            out = (ctypes.c_int32 * -count)()
            count = native.llamapy_tokenize(
                self.pointer, data, len(data), out, len(out), add_special, parse_special, stack
            )
        return out[:count]

    def _in_parts(self, string: str, parse_special: bool, stack: int) -> list[int] | None:
        """Tokenize a text that is full of markers in parts, for speed.

        None if that cannot or need not be done.
        """
        markers = self.added | self.control | self.unknown if parse_special else self.added
        parts = marker_cuts.parts(string, map(self.text, markers))
        if len(parts) == 1:
            return None
        tokens = self._at_once(parts[0], False, parse_special, stack)
        for part in parts[1:]:
            more = self._at_once(part, False, parse_special, stack)
            if more[0] != tokens.pop() or more[0] not in markers:
                return None
            tokens += more
        return tokens

    def _stack_size(self, string: str) -> int:
        span = len(string)
        if self.type != "bpe" or span <= _SHORT_TEXT:
            return 0
        if span > MAX_RUN:
            longest = max(match.end() - match.start() for match in re.finditer(r"\s+|\S+", string))
            if longest > MAX_RUN:
                raise ValueError(
                    f"the text has {longest:,} characters in a row that are all white space, or have none; "
                    f"the limit is {MAX_RUN:,}"
                )
            span = min(span, 2 * longest)
        return (span * _STACK_PER_CHARACTER // _MIB + 1) * _MIB

    def piece(self, token: int) -> bytes:
        """Return the bytes that a checked token stands for; a control token's are its marker."""
        piece = self._pieces.get(token)
        if piece is None:
            length = -64
            while length < 0:
                buffer = ctypes.create_string_buffer(-length)
                length = native.llama_token_to_piece(self.pointer, token, buffer, len(buffer), 0, True)
            piece = self._pieces[token] = buffer.raw[:length]
        return piece

    def detokenize(self, tokens: list[int], special: bool) -> str:
        """Join the tokens' pieces.

        `llama_detokenize` is not used, as it removes spaces before punctuation.
        """
        pieces, starts_text = [], True
        for token in tokens:
            piece, is_control = self.piece(token), token in self.control
            if special or not is_control:
                pieces.append(piece.removeprefix(b" ") if starts_text and self.adds_space else piece)
            starts_text = is_control and (special or starts_text)
        return b"".join(pieces).decode(errors="replace")

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before each text, as SentencePiece does."""
        return b"".join(map(self.piece, self.tokenize("a", False, False))).startswith(b" ")

    @cached_property
    def _byte_tokens(self) -> dict[bytes, int]:
        plain = (token for token in range(self.n_tokens) if token not in self.control)
        return {self.piece(token): token for token in plain if len(self.piece(token)) == 1}

    def spell(self, data: bytes) -> list[int]:
        """Return one token for each byte."""
        try:
            return [self._byte_tokens[bytes([byte])] for byte in data]
        except KeyError:
            raise ValueError(f"this vocabulary cannot spell {data!r} as plain text") from None

    def plain(self, string: str, forbidden: frozenset[int]) -> list[int]:
        """Tokenize text in which nothing may become a `forbidden` token, not even through merges."""
        tokens = self.tokenize(string, False, False)
        if self.type not in ("bpe", "spm") or forbidden.isdisjoint(tokens):
            return tokens
        return [
            t for token in tokens for t in (self.spell(self.piece(token)) if token in forbidden else [token])
        ]

    def following(self, string: str) -> list[int]:
        """Tokenize raw text that follows other tokens: no BOS, and no added space."""
        lead = "\n" if self.adds_space else ""
        tokens = self.tokenize(lead + text("the text", string), False, True)
        start = self.tokenize(lead, False, False)
        return tokens[len(start) :] if tokens[: len(start)] == start else self.continuation(string.encode())

    def continuation(self, data: bytes) -> list[int]:
        """Tokenize exactly these bytes in the middle of a text, where no space may be added."""
        lead = "\n" if self.adds_space else ""
        tokens = self.plain(lead + data.decode(errors="replace"), self.control)
        del tokens[: len(self.plain(lead, self.control))]
        return tokens if b"".join(map(self.piece, tokens)) == data else self.spell(data)

    def text(self, token: int) -> str:
        return (native.llama_vocab_get_text(self.pointer, token) or b"").decode(errors="replace")

    def score(self, token: int) -> float:
        return native.llama_vocab_get_score(self.pointer, token)

    def attributes(self, token: int) -> frozenset[str]:
        bits = native.llama_vocab_get_attr(self.pointer, token)
        return frozenset(constant_name("LLAMA_TOKEN_ATTR_", 1 << n) for n in range(16) if bits >> n & 1)
