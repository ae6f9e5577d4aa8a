"""A model's vocabulary."""

from __future__ import annotations

from .._safe.handle import Unique
from .._safe.model import ModelHandle
from .._safe.tokenizer.vocab import VocabHandle


class Vocab(Unique):
    """The tokens of a model; `len()` is their number. A token that the model lacks, such as `bos`, is None.

    The methods raise `ValueError` for an id out of range, and `ClosedError`.
    """

    def __init__(self, model: ModelHandle, handle: VocabHandle) -> None:
        self._model, self._handle = model, handle
        self.type = handle.type
        self.add_bos, self.add_eos, self.add_sep = handle.add_bos, handle.add_eos, handle.add_sep
        special = handle.special
        self.bos, self.eos, self.eot = special["bos"], special["eos"], special["eot"]
        self.sep, self.nl, self.pad, self.mask = (
            special["sep"],
            special["nl"],
            special["pad"],
            special["mask"],
        )
        self.fim_pre, self.fim_suf, self.fim_mid = special["fim_pre"], special["fim_suf"], special["fim_mid"]
        self.fim_pad, self.fim_rep, self.fim_sep = special["fim_pad"], special["fim_rep"], special["fim_sep"]

    def __len__(self) -> int:
        return self._handle.n_tokens

    def __repr__(self) -> str:
        return f"<llamapy.Vocab {self.type}, {len(self):,} tokens>"

    def _checked(self, token: int) -> int:
        self._model.check_open()
        return self._handle.check(token)

    def text(self, token: int) -> str:
        """Return the token as the vocabulary spells it, such as "Ġworld"."""
        return self._handle.text(self._checked(token))

    def piece(self, token: int) -> bytes:
        """Return the bytes that the token stands for, which may be part of a character."""
        return self._handle.piece(self._checked(token))

    def score(self, token: int) -> float:
        return self._handle.score(self._checked(token))

    def attributes(self, token: int) -> frozenset[str]:
        """Return words such as "normal", "control" and "byte"."""
        return self._handle.attributes(self._checked(token))

    def is_control(self, token: int) -> bool:
        return self._checked(token) in self._handle.control

    def is_eog(self, token: int) -> bool:
        """Tell whether the token ends a generation."""
        return self._checked(token) in self._handle.eog
