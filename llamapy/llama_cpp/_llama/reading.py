"""Reads a reply as llama-cpp-python gives it: a chunk for each token, up to where a criterion stops it."""

from __future__ import annotations

import codecs
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import llamapy

from .errors import as_the_peers_errors
from .private import shown_piece
from .sampling import Steering


def _joined(text: str, parts: list[llamapy.Chunk]) -> llamapy.Chunk:
    tokens = [token for part in parts for token in part.tokens]
    return llamapy.Chunk(text, tokens, "", [each for part in parts for each in part.logprobs or ()], [], None)


def _whole_characters(text: str, reason: str | None) -> str:
    return text.removesuffix("\ufffd") if reason == "length" else text


class _Splitter:
    """Cuts text where its tokens end. A step can bring several tokens, and their text can come later."""

    def __init__(self, vocab: llamapy.Vocab) -> None:
        self._vocab, self._decoder = vocab, codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""  # that has come, and has not been given
        self._parts: deque[llamapy.Chunk] = deque()  # each with its tokens' own text
        self._unfinished: list[llamapy.Chunk] = []  # tokens that end inside a character

    def _note(self, chunk: llamapy.Chunk, n_tokens: int) -> None:
        for index, token in enumerate(chunk.tokens[:n_tokens]):
            text = self._decoder.decode(shown_piece(self._vocab, token))
            logprobs = chunk.logprobs and chunk.logprobs[index : index + 1]
            self._unfinished.append(llamapy.Chunk(text, [token], "", logprobs, [], None))
            if not self._decoder.getstate()[0]:
                self._parts.append(_joined("".join(each.text for each in self._unfinished), self._unfinished))
                self._unfinished = []

    def add(self, chunk: llamapy.Chunk) -> Iterator[llamapy.Chunk]:
        self._note(chunk, len(chunk.tokens))
        self._text += _whole_characters(chunk.text, chunk.finish_reason)
        is_text = not (chunk.reasoning or chunk.tool_call_deltas)
        while is_text and self._parts and self._text.startswith(self._parts[0].text):
            self._text = self._text.removeprefix(self._parts[0].text)
            yield self._parts.popleft()
        awaited = self._parts[0].text if self._parts else "".join(each.text for each in self._unfinished)
        if not is_text or (self._text and (chunk.finish_reason or not awaited.startswith(self._text))):
            rest = _joined(self._text, [*self._parts, *self._unfinished])
            self._text, self._parts, self._unfinished = "", deque(), []
            yield replace(rest, reasoning=chunk.reasoning, tool_call_deltas=chunk.tool_call_deltas)
        if chunk.finish_reason:
            yield replace(_joined("", []), finish_reason=chunk.finish_reason)

    def cut(self, chunk: llamapy.Chunk, n_tokens: int) -> Iterator[llamapy.Chunk]:
        """End the reply after this many of the chunk's tokens."""
        self._note(chunk, n_tokens)
        yield from self._parts
        yield replace(_joined("", []), finish_reason="stop")


class Reading:
    """One reply. `on_end` gets it, if it is read to its end."""

    def __init__(
        self,
        stream: llamapy.Stream,
        steering: Steering,
        vocab: llamapy.Vocab,
        on_end: Callable[[llamapy.Completion], None],
    ) -> None:
        self._stream, self._steering, self._vocab, self._on_end = stream, steering, vocab, on_end

    def chunks(self) -> Iterator[llamapy.Chunk]:
        splitter, n_read = _Splitter(self._vocab), 0
        with as_the_peers_errors():
            with self._stream:
                for chunk in self._stream:
                    n_kept = self._steering.n_kept
                    if n_kept is not None and n_read + len(chunk.tokens) > n_kept:
                        yield from splitter.cut(chunk, n_kept - n_read)
                        break
                    n_read += len(chunk.tokens)
                    yield from splitter.add(chunk)
            self._on_end(self._kept())

    def whole(self) -> llamapy.Completion:
        if self._steering.can_stop:
            text = "".join(chunk.text for chunk in self.chunks())
            return replace(self._kept(), text=text)
        with as_the_peers_errors(), self._stream:
            deque(self._stream, maxlen=0)
            self._on_end(reply := self._stream.completion)
            return replace(reply, text=_whole_characters(reply.text, reply.finish_reason))

    def _kept(self) -> llamapy.Completion:
        reply, count = self._stream.completion, self._steering.n_kept
        if count is None or count > len(reply.tokens):
            return reply
        return replace(
            reply,
            tokens=reply.tokens[:count],
            logprobs=reply.logprobs and reply.logprobs[:count],
            usage=replace(reply.usage, completion_tokens=count),
            finish_reason="stop",
            stop_string=None,
        )
