"""Replies as llama-cpp-python's dicts, which differ in small ways from OpenAI's of today."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Iterator

import llamapy

from ..._wire.base import chat_logprobs
from ..._wire.chat import function_call
from ..._wire.completions import Offsets, text_logprobs
from ..._wire.generation import Piece, ScoredToken, piece_of
from ..._wire.refusal import Json
from .._chat.conversions import NO_DELTA


def _as_chunk(reply: llamapy.Completion) -> llamapy.Chunk:
    return llamapy.Chunk(
        reply.text, reply.tokens, reply.reasoning or "", reply.logprobs, reply.tool_calls, None
    )


class _Writer:
    def __init__(self, prefix: str, model: str, vocab: llamapy.Vocab, has_logprobs: bool) -> None:
        self._head = {"id": f"{prefix}-{uuid.uuid4()}", "created": int(time.time()), "model": model}
        self._vocab, self._has_logprobs = vocab, has_logprobs

    def _piece(self, chunk: llamapy.Chunk) -> Piece:
        return piece_of(0, [chunk], self._vocab, None)

    def _result(
        self, kind: str, choice: Json, reason: str | None = None, used: llamapy.Usage | None = None
    ) -> Json:
        result = self._head | {
            "object": kind,
            "choices": [{"index": 0, "logprobs": None, **choice, "finish_reason": reason}],
        }
        if used:
            counts = {"prompt_tokens": used.prompt_tokens, "completion_tokens": used.completion_tokens}
            result["usage"] = counts | {"total_tokens": sum(counts.values())}
        return result


class TextWriter(_Writer):
    """Offsets count from the start of the prompt, whether or not that is echoed."""

    def __init__(self, model: str, vocab: llamapy.Vocab, has_logprobs: bool, start: int) -> None:
        super().__init__("cmpl", model, vocab, has_logprobs)
        self._offsets = Offsets(start)

    def _choice(self, text: str, tokens: list[ScoredToken]) -> Json:
        return {
            "text": text,
            "logprobs": text_logprobs(tokens, self._offsets) if self._has_logprobs else None,
        }

    def whole(self, reply: llamapy.Completion, before: str, scored: list[ScoredToken]) -> Json:
        choice = self._choice(before + reply.text, scored + self._piece(_as_chunk(reply)).tokens)
        return self._result("text_completion", choice, reply.finish_reason, reply.usage)

    def chunks(self, stream: Iterable[llamapy.Chunk]) -> Iterator[Json]:
        for chunk in stream:
            if chunk.finish_reason:
                yield self._result("text_completion", {"text": ""}, chunk.finish_reason)
            else:
                yield self._result("text_completion", self._choice(chunk.text, self._piece(chunk).tokens))


class ChatWriter(_Writer):
    """The first call is given as `function_call` too, the form that came before tools."""

    def __init__(self, model: str, vocab: llamapy.Vocab, has_logprobs: bool) -> None:
        super().__init__("chatcmpl", model, vocab, has_logprobs)

    def _logprobs(self, piece: Piece) -> Json | None:
        return {"content": chat_logprobs(piece.tokens), "refusal": None} if self._has_logprobs else None

    def whole(self, reply: llamapy.Completion) -> Json:
        message = reply.message
        if reply.tool_calls:
            message |= {
                "content": reply.text or None,
                "function_call": dict(message["tool_calls"][0]["function"]),
            }
        choice = {"message": message, "logprobs": self._logprobs(self._piece(_as_chunk(reply)))}
        return self._result("chat.completion", choice, reply.finish_reason, reply.usage)

    def chunks(self, stream: Iterable[llamapy.Chunk], is_forced: bool) -> Iterator[Json]:
        """If a call `is_forced` by name, each delta has every key, and repeats the call's id and name."""
        kind, empty = "chat.completion.chunk", NO_DELTA if is_forced else {}
        head: Json = {}
        yield self._result(kind, {"delta": empty | {"role": "assistant"}})
        for chunk in stream:
            if chunk.finish_reason:
                yield self._result(kind, {"delta": dict(empty)}, chunk.finish_reason)
                continue
            piece = self._piece(chunk)
            calls = list(map(function_call, piece.calls))
            for call in calls if is_forced else ():
                head = call if "id" in call else head
                call |= head | {"function": head["function"] | call["function"]}
            first = next((dict(call["function"]) for call in calls if call["index"] == 0), None)
            parts = {
                "content": piece.text,
                "reasoning_content": piece.reasoning,
                "tool_calls": calls,
                "function_call": first,
            }
            delta = {key: value for key, value in parts.items() if value} or {"content": ""}
            yield self._result(kind, {"delta": empty | delta, "logprobs": self._logprobs(piece)})
