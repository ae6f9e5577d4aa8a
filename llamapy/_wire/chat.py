"""OpenAI's /v1/chat/completions. Its messages and tools are the library's own."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar

from pydantic import Field

import llamapy

from .base import Counting, Event, Fields, ReplyWriter, TopCount, chat_logprobs, schema_of
from .choices import ChoicesRequest, ChoicesWriter
from .generation import Generate, Piece, Started
from .refusal import Json, Refusal, unsupported
from .toolbox import Toolbox, custom_input

Limit = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 is none, as in llama.cpp


class _Message(Fields):
    role: str
    content: str | list[Json] = ""
    name: str | None = None
    tool_calls: list[Json] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: None = None
    audio: None = None
    refusal: str = ""

    def for_library(self) -> Json:
        message = self.model_dump(exclude_none=True, exclude={"content", "refusal"})
        content = self.content or self.refusal
        if self.tool_calls:
            message["tool_calls"] = list(map(_as_function_call, self.tool_calls))
        return message | {"content": content if isinstance(content, str) else list(map(_part, content))}


def _as_function_call(call: Json) -> Json:
    if not isinstance(custom := call.get("custom"), dict):
        return call
    return {"id": call.get("id"), "name": custom.get("name"), "arguments": {"input": custom.get("input")}}


def _part(part: Json) -> Json:
    if part.get("type") == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    if part.get("type") == "audio_url":  # vLLM's
        url = part.get("audio_url")
        url = url.get("url") if isinstance(url, dict) else url
        if not isinstance(url, str) or not url.startswith("data:"):
            raise unsupported("this audio_url", "it must be a data: URL, since nothing is fetched")
        return {"type": "input_audio", "input_audio": {"data": url.partition(",")[2]}}
    return part


class ChatRequest(ChoicesRequest):
    field_names = {"schema": "response_format", "logprobs": "top_logprobs"}

    messages: list[_Message] = Field(min_length=1)
    max_tokens: Limit = -1
    max_completion_tokens: Limit | None = None
    tools: list[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    add_generation_prompt: bool = True

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools)

    def generation(self) -> Generate:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "invalid_value", "top_logprobs")
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        self._ignored += self.toolbox.left_out
        options = self.options(
            max_tokens=None if limit < 0 else limit,
            schema=schema_of(self.response_format, "response_format"),
            logprobs=self.top_logprobs if self.logprobs else None,
            **self.toolbox.options(self.tool_choice, self.parallel_tool_calls),
        )
        messages = [message.for_library() for message in self.messages]
        return Generate(
            [messages], options, self.stream, self.n, add_generation_prompt=self.add_generation_prompt
        )

    def writer(self, model: str) -> ReplyWriter:
        return _ChatWriter(model, self)


class ChatCountRequest(Counting, ChatRequest):
    pass


class _ChatWriter(ChoicesWriter):
    prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    nothing: ClassVar[Json] = {"delta": {}}
    _request: ChatRequest

    def __init__(self, model: str, request: ChatRequest) -> None:
        super().__init__(model, request)
        self._toolbox = request.toolbox
        self._custom: dict[int, llamapy.ToolCallDelta] = {}  # each choice's open call to a custom tool

    def begin(self, started: Started) -> Iterator[Event]:
        yield from super().begin(started)
        for index in range(self._request.n):
            delta = {"role": "assistant", "content": ""}
            yield self.chunk([{"index": index, "delta": delta, "finish_reason": None}])

    def choice(self, piece: Piece) -> Json:
        streams = self._request.stream
        message: Json = {} if streams else {"role": "assistant", "content": None if piece.calls else ""}
        if piece.text:
            message["content"] = piece.text
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if calls := list(self._calls(piece)):
            message["tool_calls"] = calls if streams else [_without_index(call) for call in calls]
        logprobs = {"content": chat_logprobs(piece.tokens)} if self._request.logprobs else None
        return {"delta" if streams else "message": message, "logprobs": logprobs}

    def _calls(self, piece: Piece) -> Iterator[Json]:
        """Write the calls of a piece.

        A custom tool's input is inside the JSON of its call, so that call is held until it is whole.
        """
        for delta in piece.calls:
            held = self._custom.pop(piece.index, None)
            if held and delta.id is None:
                self._custom[piece.index] = replace(held, arguments=held.arguments + delta.arguments)
                continue
            if held:
                yield _custom_call(held)
            if self._toolbox.called(delta.name).is_custom:
                self._custom[piece.index] = delta
            else:
                yield function_call(delta)
        if piece.ending and piece.index in self._custom:
            yield _custom_call(self._custom.pop(piece.index))


def function_call(delta: llamapy.ToolCallDelta) -> Json:
    """Write a call or a part of one. Clients join the parts, so only the first has the id and the name."""
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}


def _custom_call(call: llamapy.ToolCallDelta) -> Json:
    custom = {"name": call.name, "input": custom_input(call.arguments)}
    return {"index": call.index, "id": call.id, "type": "custom", "custom": custom}


def _without_index(call: Json) -> Json:
    return {key: value for key, value in call.items() if key != "index"}
