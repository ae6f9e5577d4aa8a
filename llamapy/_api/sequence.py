"""A run of tokens that its user steers by hand."""

from __future__ import annotations

import hashlib
import threading
import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self, Unpack

from .._errors import Error, StateError
from .._files import StrPath, user_path
from .._loop.cache import Hold
from .._loop.driver import Driver
from .._loop.generation import Generation
from .._loop.jobs import Evaluation, Job, Logits
from .._loop.results import Chunk, Completion
from .._options import integer, resolve, takes
from .._safe import process
from . import state_file
from .closing import Closing
from .prompts import Chat, Prompt, Prompts
from .requests import GenerateOptions, check_fits, make_request
from .streams import Stream


@dataclass(frozen=True)
class Home:
    """What a sequence needs of its context. `setting` names all else that a cached state depends on."""

    driver: Driver
    prompts: Prompts
    fingerprint: bytes
    setting: str

    def setting_with(self, adapted: str) -> bytes:
        return hashlib.sha256(f"{self.setting} {adapted}".encode()).digest()


class Sequence(Closing):
    """Tokens in a context, from `Context.sequence` or `Context.load`.

    There can be any number. One that the context has evicted is recomputed when next used. Methods raise
    `ClosedError`, and one that fails leaves the sequence as it was.
    """

    def __init__(self, home: Home) -> None:
        self._home, self._driver = home, home.driver
        self._tokens: list[int] = []
        self._logits: Logits | None = None
        self._hold: Hold | None = None
        self._edits = 0
        self._lock = threading.RLock()
        self._job: weakref.ref[Job] | None = None
        self._closed = False

    def _check_open(self) -> None:
        self._driver.check_open()
        if self._closed:
            process.raise_closed("sequence")

    def _set(self, tokens: list[int], logits: Logits | None, hold: Hold | None) -> None:
        self._tokens, self._logits, self._hold, self._edits = tokens, logits, hold, self._edits + 1

    def _complete(self, job: Job) -> None:
        self._job = weakref.ref(job)
        self._check_open()
        self._driver.complete(job)
        self._check_open()

    def _evaluate(self, job: Evaluation) -> Logits:
        check_fits(len(job.tokens), self._driver.context.max_length, "sequence")
        self._complete(job)
        assert job.logits
        return job.logits

    def __len__(self) -> int:
        return len(self._tokens)

    def __repr__(self) -> str:
        return f"<llamapy.Sequence of {len(self)} tokens>"

    @property
    def tokens(self) -> list[int]:
        """A copy of the tokens so far."""
        self._check_open()
        return self._tokens.copy()

    @property
    def logits(self) -> NDArray[np.float32]:
        """A copy of the logits for the next token. Raises `ValueError` if the sequence is empty."""
        with self._lock:
            self._check_open()
            if not self._tokens:
                raise ValueError("an empty sequence has no logits; feed it first")
            if not self._logits or self._logits.adapted != self._driver.context.adapted:
                job = Evaluation(self.tokens)
                self._logits, self._hold = self._evaluate(job), job.hold
            return self._logits.values.copy()

    def feed(self, prompt: Prompt) -> Self:
        """Add text, token ids or messages, and evaluate them. Raises `ContextFullError`.

        Messages that follow other tokens first end the assistant's open turn.
        """
        with self._lock:
            self._check_open()
            new = self._home.prompts.read(prompt, first=not self._tokens)
            if isinstance(new, Chat):
                new = new.following() if self._tokens else new.tokens()
            if new:
                job = Evaluation(self._tokens + new)
                self._set(job.tokens.copy(), self._evaluate(job), job.hold)
        return self

    def _generation(self, options: GenerateOptions, streaming: bool) -> Generation:
        prompts, limit = self._home.prompts, self._driver.context.max_length
        request = make_request(prompts, self.tokens, resolve(GenerateOptions, options), limit, shift=False)
        job = Generation(request, prompts.vocab, streaming, self._logits)
        job.hold = Hold()
        return job

    @takes(GenerateOptions)
    def generate(self, **options: Unpack[GenerateOptions]) -> Completion:
        """Continue the sequence, and add the reply's tokens to it. As `Context.generate` otherwise."""
        with self._lock:
            self._complete(job := self._generation(options, streaming=False))
            completion = job.completion()
            if completion.tokens:
                self._set(self._tokens + completion.tokens, None, job.hold)
            return completion

    @takes(GenerateOptions)
    def stream(self, **options: Unpack[GenerateOptions]) -> Stream:
        """`generate`, in chunks. Each joins the sequence as it is read; any other change ends the stream."""
        with self._lock:
            job = self._generation(options, streaming=True)
            self._job, expected = weakref.ref(job), self._edits

        def on_read(chunk: Chunk | None) -> None:
            nonlocal expected
            with self._lock:
                self._check_open()
                if self._edits != expected:
                    raise Error("the sequence was changed while this stream was open")
                if chunk and chunk.tokens:
                    self._tokens += chunk.tokens
                    self._set(self._tokens, None, job.hold)
                    expected = self._edits

        return Stream(self._driver, job, on_read)

    def rewind(self, n: int) -> Self:
        """Drop the last `n` tokens. Raises `ValueError` if there are fewer."""
        with self._lock:
            self._check_open()
            if n := integer("n", n, 0, len(self._tokens)):
                self._set(self._tokens[:-n], None, self._hold)
        return self

    def fork(self) -> Sequence:
        """An independent copy, which shares this one's cached tokens."""
        other = Sequence(self._home)
        with self._lock:
            other._set(self.tokens, self._logits, self._hold)
        return other

    def save(self, path: StrPath) -> None:
        """Write the tokens and their cached state, atomically, for `Context.load`. Raises `OSError`."""
        target, home = user_path(path), self._home
        with self._lock:
            job = Evaluation(self.tokens, self._logits, export=True)
            logits = self._evaluate(job) if job.tokens else Logits(np.empty(0, np.float32), "")
        setting, state = home.setting_with(logits.adapted), memoryview(job.exported or b"")
        state_file.write(
            target, state_file.Saved(home.fingerprint, setting, job.tokens, logits.values, state)
        )

    def close(self) -> None:
        """Stop any call in progress, and let the context evict these tokens first."""
        self._closed, self._hold = True, None
        if job := self._job and self._job():
            self._driver.cancel(job)


def load(home: Home, path: StrPath) -> Sequence:
    context, source = home.driver.context, user_path(path)
    home.driver.check_open()
    saved = state_file.read(source)
    if saved.model != home.fingerprint:
        raise StateError(f"cannot load {source}: it was saved from another model, or another quantization")
    if not all(0 <= token < context.n_vocab for token in saved.tokens):
        raise StateError(f"cannot load {source}: it is damaged: it has tokens that the model lacks")
    sequence, job, adapted = Sequence(home), Evaluation(saved.tokens), context.adapted
    if saved.setting == home.setting_with(adapted) and len(saved.logits) == context.n_vocab:
        job.logits, job.state = Logits(saved.logits, adapted), saved.state
    if saved.tokens:
        sequence._set(saved.tokens.copy(), sequence._evaluate(job), job.hold)
    return sequence
