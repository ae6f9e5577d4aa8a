"""`Llama._model` and `Llama._ctx`. They are private in llama-cpp-python, but programs call these methods."""

from __future__ import annotations

from collections.abc import Sequence

import llamapy

from ..llama_cpp import RawPointer
from .state import Evaluated


class LlamaModel:
    model, vocab = RawPointer(), RawPointer()

    def __init__(self, state: Evaluated) -> None:
        self._state = state

    @property
    def _model(self) -> llamapy.Model:
        return self._state.opened.model

    def n_vocab(self) -> int:
        return self._model.n_vocab

    def n_embd(self) -> int:
        return self._model.n_embd

    def n_ctx_train(self) -> int:
        return self._model.n_ctx_train

    def n_params(self) -> int:
        return self._model.n_params

    def size(self) -> int:
        return self._model.size

    def desc(self) -> str:
        return self._model.description

    def metadata(self) -> dict[str, str]:
        return dict(self._model.metadata)

    def add_bos_token(self) -> bool:
        return self._model.vocab.add_bos

    def token_bos(self) -> int:
        return _or_none(self._model.vocab.bos)

    def token_eos(self) -> int:
        return _or_none(self._model.vocab.eos)

    def token_eot(self) -> int:
        return _or_none(self._model.vocab.eot)

    def token_nl(self) -> int:
        return _or_none(self._model.vocab.nl)

    def token_get_text(self, token: int) -> str:
        return self._model.vocab.text(token)

    def tokenize(self, text: bytes, add_bos: bool, special: bool) -> list[int]:
        return self._model.tokenize(text.decode(errors="replace"), add_special=add_bos, parse_special=special)

    def detokenize(self, tokens: Sequence[int], special: bool = False) -> bytes:
        vocab = self._model.vocab
        text = b"".join(vocab.piece(token) if special else shown_piece(vocab, token) for token in tokens)
        return text.removeprefix(b" ") if len(tokens) and tokens[0] == vocab.bos else text


class LlamaContext:
    ctx, memory = RawPointer(), RawPointer()

    def __init__(self, state: Evaluated) -> None:
        self._state = state

    def kv_cache_clear(self) -> None:
        self._state.tokens = []


def shown_piece(vocab: llamapy.Vocab, token: int) -> bytes:
    return b"" if vocab.attributes(token) & {"control", "unknown"} else vocab.piece(token)


def _or_none(token: int | None) -> int:
    return -1 if token is None else token
