"""A run of tokens that its user steers by hand."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self, Unpack

from .._loop.outputs import EvaluationOutput, GenerationOutput, RequestOutput
from .._loop.replicas.router import Requests
from .._loop.requests import EvaluateRequest, Logits, Pin
from .._loop.results import Chunk, Completion
from .._prompt.chat import Chat
from .._prompt.lengths import check_fits
from .._prompt.prepare import Checked, Prompt, read
from .._safe import process
from .._safe.spans import for_users, media_in
from .._util.errors import Error
from .._util.files import StrPath, user_path
from .._util.options import integer, takes
from .builder import RequestBuilder
from .closing import Closing
from .requests import GenerateOptions, OtherOptions
from .sequence_files import SequenceFiles
from .streams import Stream

_T = TypeVar("_T")


class Sequence(Closing):
    """Tokens in a context, from `Context.sequence` or `Context.load`.

    There can be any number. One that the context has evicted is recomputed when next used. Methods raise
    `ClosedError`, and one that fails leaves the sequence as it was.
    """

    def __init__(
        self,
        loop: Requests,
        builder: RequestBuilder,
        files: SequenceFiles,
        saved: EvaluateRequest | None = None,
    ) -> None:
        self._builder, self._files, self._loop = builder, files, loop
        self._tokens: list[int] = []
        self._logits: Logits | None = None
        self._pin: Pin | None = None
        self._n_edits = 0
        self._lock = threading.RLock()
        self._under_way: weakref.ref[RequestOutput] | None = None
        self._closed = False
        if saved and saved.tokens:
            self._become(saved)

    def _check_open(self) -> None:
        self._loop.check_open()
        if self._closed:
            process.raise_closed("sequence")

    def _set(self, tokens: list[int], logits: Logits | None, pin: Pin | None) -> None:
        self._tokens, self._logits, self._pin = tokens, logits, pin
        self._n_edits += 1

    def _complete(self, output: RequestOutput) -> None:
        self._under_way = weakref.ref(output)
        self._check_open()
        self._loop.complete(output)
        self._check_open()

    def _evaluate(self, request: EvaluateRequest) -> EvaluationOutput:
        check_fits(len(request.tokens), self._loop.max_length, "sequence")
        output = EvaluationOutput(request)
        self._complete(output)
        return output

    def _become(self, request: EvaluateRequest) -> None:
        logits = self._evaluate(request).logits
        self._set(request.tokens.copy(), logits, request.pin)

    def __len__(self) -> int:
        return len(self._tokens)

    def __repr__(self) -> str:
        return f"<llamapy.Sequence of {len(self)} tokens>"

    @property
    def tokens(self) -> list[int]:
        """A copy of the tokens so far. Those of an image or a sound are -1."""
        return for_users(self._copy())

    def _copy(self) -> Checked:
        self._check_open()
        return Checked(self._tokens)

    @property
    def logits(self) -> NDArray[np.float32]:
        """A copy of the logits for the next token. Raises `ValueError` if the sequence is empty."""
        with self._lock:
            self._check_open()
            if not self._tokens:
                raise ValueError("an empty sequence has no logits; feed it first")
            if not self._logits or self._logits.adapters != self._loop.adapters:
                request = EvaluateRequest(tokens=self._copy(), pin=Pin())
                self._logits = self._evaluate(request).logits
                self._pin = request.pin
            return self._logits.values.copy()

    def feed(self, prompt: Prompt) -> Self:
        """Add text, token ids or messages, and evaluate them. Raises `ContextFullError`.

        Messages that follow other tokens first end the assistant's open turn.
        """
        with self._lock:
            self._check_open()
            new = read(self._builder.encoder, prompt, first=not self._tokens)
            if isinstance(new, Chat):
                new = new.following() if self._tokens else new.tokens()
            if new:
                self._become(EvaluateRequest(tokens=self._tokens + new, pin=Pin()))
        return self

    def _output(self, options: Mapping[str, Any], streaming: bool) -> GenerationOutput:
        tokens, checked = self._copy(), self._builder.checked(options)
        return self._builder.generation(tokens, checked, streaming=streaming, logits=self._logits, pin=Pin())

    @overload
    def generate(self, *, schema: type[_T], **options: Unpack[OtherOptions]) -> Completion[_T | None]: ...
    @overload
    def generate(self, **options: Unpack[GenerateOptions]) -> Completion[Any]: ...
    @takes(GenerateOptions)
    def generate(self, **options: Any) -> Completion[Any]:
        """Continue the sequence, and add the reply's tokens to it. As `Context.generate` otherwise."""
        with self._lock:
            output = self._output(options, streaming=False)
            self._complete(output)
            completion = output.completion()
            if completion.tokens:
                self._set(self._tokens + completion.tokens, None, self._pin_after(output))
            return completion

    def _pin_after(self, output: GenerationOutput) -> Pin | None:
        """Keep the old pin if the whole reply was forced, since it then never reached the cache."""
        return output.request.pin if output.has_started else self._pin

    @overload
    def stream(self, *, schema: type[_T], **options: Unpack[OtherOptions]) -> Stream[_T | None]: ...
    @overload
    def stream(self, **options: Unpack[GenerateOptions]) -> Stream[Any]: ...
    @takes(GenerateOptions)
    def stream(self, **options: Any) -> Stream[Any]:
        """Generate in chunks. Each joins the sequence as it is read; any other change ends the stream."""
        with self._lock:
            output = self._output(options, streaming=True)
            self._under_way = weakref.ref(output)
            expected_edits = self._n_edits

        def on_read(chunk: Chunk | None) -> None:
            nonlocal expected_edits
            with self._lock:
                self._check_open()
                if self._n_edits != expected_edits:
                    raise Error("the sequence was changed while this stream was open")
                if chunk and chunk.tokens:
                    self._tokens += chunk.tokens
                    self._set(self._tokens, None, self._pin_after(output))
                    expected_edits = self._n_edits

        return Stream(self._loop, output, on_read)

    def rewind(self, n: int) -> Self:
        """Drop the last `n` tokens. Raises `ValueError` if there are fewer, or if that would cut a medium."""
        with self._lock:
            self._check_open()
            if n := integer("n", n, 0, len(self._tokens)):
                for cells, medium in media_in(self._tokens):
                    if len(self) - n in cells[1:]:
                        raise ValueError(
                            f"that would cut {medium.name}; rewind at most {len(self) - cells.stop} tokens, "
                            f"or at least {len(self) - cells.start}"
                        )
                self._set(self._tokens[:-n], None, self._pin)
        return self

    def fork(self) -> Sequence:
        """Make an independent copy, which shares this one's cached tokens."""
        other = Sequence(self._loop, self._builder, self._files)
        with self._lock:
            other._set(self._copy(), self._logits, self._pin)
        return other

    def save(self, path: StrPath) -> None:
        """Write the tokens, media and cached state, atomically, for `Context.load`. Raises `OSError`."""
        target = user_path(path)
        logits, state = Logits(np.empty(0, np.float32), ""), None
        with self._lock:
            tokens = self._copy()
            if tokens:
                request = EvaluateRequest(tokens=tokens, logits=self._logits, exports_state=True, pin=Pin())
                output = self._evaluate(request)
                logits, state, self._pin = output.logits, output.state, request.pin
        self._files.write(target, tokens, logits, state)

    def close(self) -> None:
        """Stop any call in progress, and let the context evict these tokens first."""
        self._closed = True
        self._pin = None
        output = self._under_way() if self._under_way else None
        if output:
            self._loop.cancel(output)
