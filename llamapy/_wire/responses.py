"""OpenAI's /v1/responses."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Iterator
from typing import Any, Literal

import pydantic

from .base import (
    Count,
    Counting,
    Effort,
    Event,
    Fields,
    Generation,
    ReplyWriter,
    TopCount,
    chat_logprobs,
    new_id,
    schema_of,
)
from .blocks import Block, BlockWriter
from .generation import Generate, ScoredToken, Started
from .refusal import Json, Refusal
from .response_items import InputItem, messages_of
from .store import ResponseStore
from .toolbox import Toolbox, custom_input

_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_MESSAGE: Json = {"type": "message", "role": "assistant"}
_KEY_LENGTH = len(new_id(""))  # an item's id is a prefix, its response's key, and its index


class _Text(Fields):
    format: Json | None = None
    verbosity: str | None = None


class _Reasoning(Fields):
    effort: Effort | None = None


class ResponseRequest(Generation):
    field_names = {"schema": "text.format", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}

    input: str | list[InputItem] = []
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Json] = []
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []
    top_logprobs: TopCount = 0
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, str] = {}
    _items: list[InputItem] = pydantic.PrivateAttr([])  # the whole conversation, with no references
    _store: ResponseStore = pydantic.PrivateAttr()

    def use_store(self, store: ResponseStore, model: str) -> None:
        self._store = store
        if previous := self.previous_response_id:
            earlier = store.conversation(previous, model)
            if earlier is None:
                message = f"Previous response with id {previous!r:.100} not found."
                raise Refusal(400, message, "previous_response_not_found", "previous_response_id")
            self._items = list(map(InputItem.model_validate, earlier))
        given = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        referred = [item.id for item in given if item.is_reference]
        if len(set(referred)) < len(referred):  # or a small body could stand for a huge prompt
            raise Refusal(400, "input refers to one item twice", "invalid_value", "input")
        self._items += [_stored_item(store, model, item.id) if item.is_reference else item for item in given]

    def remember(self, model: str, response: Json) -> None:
        if self.store:
            self._store.add(model, response, [item.model_dump(exclude_unset=True) for item in self._items])

    @property
    def echoed(self) -> Json:
        """The settings that a response repeats."""
        text = {"format": {"type": "text"}} | self.text.model_dump(exclude_none=True)
        sampling = {name: self._extras.get(name) for name in ("temperature", "top_p")}
        return sampling | {"metadata": self.metadata, "text": text, "truncation": self.truncation}

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox([*self.tools, *(tool for item in self._items for tool in item.tools)])

    def generation(self) -> Generate:
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        self._ignored += self.toolbox.left_out
        options = self.options(
            max_tokens=self.max_output_tokens,
            schema=schema_of(self.text.format, "text.format"),
            logprobs=self.top_logprobs if has_logprobs else None,
            reasoning_effort=self.reasoning.effort,
            **self.toolbox.options(self.tool_choice, self.parallel_tool_calls),
        )
        if not (messages := messages_of(self._items)):
            raise Refusal(400, "input has no messages", "invalid_value", "input")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return Generate([system + messages], options, self.stream, drops_oldest=self.truncation == "auto")

    def writer(self, model: str) -> ReplyWriter:
        return _ResponseWriter(model, self)


class ResponseCountRequest(Counting, ResponseRequest):
    pass


def _stored_item(store: ResponseStore, model: str, item_id: str) -> InputItem:
    key = item_id.partition("_")[2][:_KEY_LENGTH]
    for item in store.output(f"resp_{key}", model) or ():
        if item["id"] == item_id:
            return InputItem.model_validate(item)
    raise Refusal(404, f"Item with id {item_id!r:.100} not found.", None, "input")


class _ResponseWriter(BlockWriter):
    def __init__(self, model: str, request: ResponseRequest) -> None:
        super().__init__(model)
        self._request = request
        self._key, self._created = new_id(""), int(time.time())
        self._numbers = itertools.count()
        self._toolbox = request.toolbox
        self._is_announced = False

    def _event(self, name: str, /, **fields: Any) -> Event:
        return name, {"type": name, "sequence_number": next(self._numbers), **fields}

    def _about(self, name: str, block: Block, /, **fields: Any) -> Event:
        fields |= {"item_id": self._id_of(block), "output_index": block.index}
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(f"response.{name}", **fields)

    def _id_of(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._key}{block.index}"

    def _part(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = chat_logprobs(block.tokens)
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _item(self, block: Block, is_open: bool = False) -> Json:
        is_cut = block.value() is None if block.kind == "call" else self._is_cut and block is self.blocks[-1]
        status = "in_progress" if is_open else "incomplete" if is_cut else "completed"
        item: Json = {"id": self._id_of(block), "status": status}
        if block.kind == "call":
            tool = self._toolbox.called(block.name)
            item |= {"call_id": block.call_id, "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.is_custom:
                return item | {"type": "custom_tool_call", "input": custom_input(block.text)}
            return item | {"type": "function_call", "arguments": block.text}
        kind = {"type": "reasoning", "summary": []} if block.kind == "reasoning" else _MESSAGE
        return item | kind | {"content": [] if is_open else [self._part(block)]}

    @property
    def _is_cut(self) -> bool:
        return self.ending is not None and self.ending.reason == "length"

    def _response(self, status: str, **more: Any) -> Json:
        request = self._request
        return {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "output": [self._item(block) for block in self.blocks],
            "instructions": request.instructions,
            "max_output_tokens": request.max_output_tokens,
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "previous_response_id": request.previous_response_id,
            "store": request.store,
            "tool_choice": request.tool_choice or "auto",
            "tools": request.tools,
            **request.echoed,
            "error": None,
            "incomplete_details": None,
            **more,
        }

    def begin(self, started: Started) -> Iterator[Event]:
        return self.keep_alive()

    def keep_alive(self) -> Iterator[Event]:
        response = self._response("in_progress", output=[])
        if not self._is_announced:
            self._is_announced = True
            yield self._event("response.created", response=response)
        yield self._event("response.in_progress", response=response)

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._toolbox.called(block.name).is_custom

    def opened(self, block: Block) -> Iterator[Event]:
        yield self._event(
            "response.output_item.added", output_index=block.index, item=self._item(block, True)
        )
        if block.kind != "call":
            yield self._about("content_part.added", block, part=self._part(block))

    def extended(self, block: Block, text: str, tokens: list[ScoredToken]) -> Iterator[Event]:
        more = {"logprobs": chat_logprobs(tokens)} if block.kind == "text" else {}
        if not self._is_custom(block):  # its input is inside the JSON, and is sent when that is whole
            yield self._about(f"{_STREAMS[block.kind]}.delta", block, delta=text, **more)

    def closed(self, block: Block) -> Iterator[Event]:
        name = f"{_STREAMS[block.kind]}.done"
        if self._is_custom(block):
            yield self._about("custom_tool_call_input.delta", block, delta=custom_input(block.text))
            yield self._about("custom_tool_call_input.done", block, input=custom_input(block.text))
        elif block.kind == "call":
            yield self._about(name, block, name=self._toolbox.called(block.name).name, arguments=block.text)
        else:
            more = {"logprobs": chat_logprobs(block.tokens)} if block.kind == "text" else {}
            yield self._about(name, block, text=block.text, **more)
            yield self._about("content_part.done", block, part=self._part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=self._item(block))

    def end(self) -> Iterator[Event]:
        response = self.whole()
        yield self._event(f"response.{response['status']}", response=response)

    def fail(self, refusal: Refusal) -> Iterator[Event]:
        """End the stream with an error. OpenAI's client raises only for an event that has an `error`."""
        code = refusal.code if refusal.lengths or refusal.status == 429 else "server_error"
        error = {"code": code, "message": refusal.for_openai()["error"]["message"]}
        yield self._event("error", **error, param=None, **refusal.for_openai())
        yield self._event("response.failed", response=self._response("failed", error=error))

    def whole(self) -> Json:
        assert self.ending
        used = self.ending.usage
        usage = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.ending.reasoning_tokens},
            "total_tokens": used.prompt_tokens + used.completion_tokens,
        }
        cut = {"reason": "max_output_tokens"} if self._is_cut else None
        response = self._response("incomplete" if cut else "completed", usage=usage, incomplete_details=cut)
        self._request.remember(self.model, response)
        return response
