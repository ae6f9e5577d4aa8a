"""The tokens that a `Llama` has evaluated, for `eval`, `generate`, `save_state` and the like."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import llamapy

from .._state import LlamaState
from .opened import Opened


class Evaluated:
    """A completion only notes its tokens. The sequence catches up, from the cache, when it is next needed."""

    def __init__(self, opened: Opened) -> None:
        self.opened, self.lock = opened, threading.RLock()
        self._noting = threading.RLock()  # not `lock`, which is held while a processor may read the tokens
        self._tokens: list[int] = []
        self._prompt: Callable[[], list[int]] | None = None  # it comes before those, and is not yet tokenized
        self._sequence: llamapy.Sequence | None = None

    def move_to(self, opened: Opened) -> None:
        """Go on in another context. Requests that are under way keep the one that they began in."""
        with self.lock:
            self.opened, self._sequence = opened, None

    def note(self, prompt: Callable[[], list[int]], reply: list[int]) -> None:
        """Take a completion's tokens. Few programs read them, so a chat is not rendered again until then."""
        with self._noting:
            self._prompt, self._tokens = prompt, reply

    @property
    def tokens(self) -> list[int]:
        """The tokens so far, or none after a prompt with media."""
        with self._noting:
            if self._prompt:
                prompt = self._prompt()
                self._prompt, self._tokens = None, [] if -1 in prompt else prompt + self._tokens
            return self._tokens

    @tokens.setter
    def tokens(self, tokens: list[int]) -> None:
        with self._noting:
            self._prompt, self._tokens = None, tokens

    def sequence(self) -> llamapy.Sequence:
        with self.lock:
            tokens, held = self.tokens, [] if self._sequence is None else self._sequence.tokens
            if self._sequence is None or held != tokens[: len(held)]:
                self._sequence, held = self.opened.context().sequence(), []
            return self._sequence.feed(tokens[len(held) :]) if len(tokens) > len(held) else self._sequence

    def logits_at(self, position: int) -> NDArray[np.float32]:
        """Return the logits for the token after the one at `position`."""
        with self.lock:
            if position == len(self.tokens) - 1:
                return self.sequence().logits
            with self.opened.context().sequence() as part:
                return part.feed(self.tokens[: position + 1]).logits

    def save(self, seed: int) -> LlamaState:
        with self.lock, tempfile.TemporaryDirectory() as folder:
            sequence, file = self.sequence(), Path(folder, "state")
            sequence.save(file)
            scores = (
                sequence.logits[None]
                if len(sequence)
                else np.empty((0, self.opened.model.n_vocab), np.float32)
            )
            data = file.read_bytes()
            return LlamaState(
                np.array(sequence.tokens, np.intc), scores, len(sequence), data, len(data), seed
            )

    def load(self, state: LlamaState) -> None:
        """Restore a state.

        A state that llama-cpp-python saved has another format, so its tokens are evaluated again.
        """
        with self.lock, tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "state")).write_bytes(state.llama_state)
            tokens = [int(token) for token in state.input_ids[: state.n_tokens]]
            try:
                self._sequence = self.opened.context().load(file)
            except llamapy.StateError:
                self._sequence = self.opened.context().sequence().feed(tokens)
            self.tokens = tokens


class Scores:
    """Stands for an array with a row of logits for each token. A row is computed when it is read."""

    def __init__(self, evaluated: Evaluated, n_vocab: int) -> None:
        self._evaluated, self.shape = evaluated, (len(evaluated.tokens), n_vocab)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        rows, *columns = index if isinstance(index, tuple) else (index,)
        chosen = np.arange(len(self))[rows]
        found = np.array([self._evaluated.logits_at(int(row)) for row in chosen.ravel()], np.float32)
        return found.reshape(*chosen.shape, self.shape[1])[(..., *columns)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)
