"""Saves a context's sequences, and checks a saved one against the context that loads it."""

from __future__ import annotations

from pathlib import Path

from .._loop.cache import state_file
from .._loop.replicas.router import Requests
from .._loop.requests import EvaluateRequest, Logits, Pin
from .._prompt.encoder import Encoder
from .._safe.spans import for_users, media_in
from .._safe.state_key import StateKey
from .._util.errors import StateError
from .._util.files import StrPath, user_path


class SequenceFiles:
    def __init__(self, loop: Requests, encoder: Encoder, key: StateKey) -> None:
        self._loop, self._encoder, self.key = loop, encoder, key

    def write(self, path: Path, tokens: list[int], logits: Logits, state: bytearray | None) -> None:
        """Save a sequence. Raises `OSError`."""
        media = media_in(tokens)
        setting, data = self.key.setting(logits.adapters, bool(media)), memoryview(state or b"")
        state_file.write(
            path, state_file.Saved(self.key.model, setting, for_users(tokens), logits.values, data, media)
        )

    def read(self, path: StrPath) -> EvaluateRequest:
        """Make the request that restores a file. It has logits only if the saved state fits this context.

        Raises `StateError` and `OSError`.
        """
        source, adapters = user_path(path), self._loop.adapters
        saved = state_file.read(source)
        if saved.model != self.key.model:
            raise StateError(
                f"cannot load {source}: it was saved from another model, or another quantization"
            )
        try:
            tokens = self._with_media(saved)
        except ValueError as error:
            raise StateError(f"cannot load {source}: {error}") from None
        fits = (
            self.key.fits(saved.setting, adapters, bool(saved.media))
            and len(saved.logits) == self._encoder.vocab.n_tokens
            and for_users(tokens) == saved.tokens
        )
        logits = Logits(saved.logits, adapters) if fits else None
        return EvaluateRequest(tokens=tokens, logits=logits, state=saved.state, pin=Pin())

    def _with_media(self, saved: state_file.Saved) -> list[int]:
        """Lay each medium out afresh, since another projector or engine may make other tokens of it."""
        tokens: list[int] = []
        start = 0
        for cells, medium in [*saved.media, (range(len(saved.tokens), 0), None)]:
            text = saved.tokens[start : cells.start]
            if not all(0 <= token < self._encoder.vocab.n_tokens for token in text):
                raise ValueError("it is damaged: it has tokens that the model lacks")
            tokens += text + (self._encoder.medium(medium) if medium else [])
            start = cells.stop
        return tokens
