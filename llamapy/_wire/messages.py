"""Anthropic's /v1/messages, and its count_tokens."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field

from .base import (
    Count,
    Counting,
    Effort,
    Event,
    Fields,
    Generation,
    ReplyWriter,
    new_id,
    schema_of,
    text_or_parts,
)
from .blocks import Block, BlockWriter
from .generation import Generate, ScoredToken, Started
from .refusal import Json, Refusal, unsupported
from .toolbox import cannot_force

# One client starts its system prompt with this and a value that changes, which would spoil the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SIGNATURE = "unsigned"  # clients drop a thought that has none. Nothing checks it when it comes back.
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Source(Fields):
    type: Literal["base64", "text"]  # no URL is fetched
    data: str


class _Block(Fields):
    type: Literal[
        "text",
        "image",
        "document",
        "search_result",
        "tool_use",
        "tool_result",
        "tool_reference",
        "thinking",
        "redacted_thinking",
    ]
    text: str = ""
    thinking: str = ""
    source: _Source | str | None = None
    title: str = ""
    tool_name: str = ""
    id: str | None = None
    name: str | None = None
    input: Json = {}
    tool_use_id: str | None = None
    content: str | list[_Block] = ""
    is_error: bool = False

    def part(self) -> Json:
        source = self.source if isinstance(self.source, _Source) else None
        if self.type == "text":
            return {"type": "text", "text": self.text}
        if self.type == "tool_reference":  # every tool is offered from the start, deferred or not
            return {"type": "text", "text": f"The tool {self.tool_name} is available.\n"}
        if self.type == "search_result" and not source:
            texts = [self.content] if isinstance(self.content, str) else [each.text for each in self.content]
            return {"type": "text", "text": "\n".join([f"{self.title} ({self.source})", *texts, ""])}
        if self.type == "image" and source and source.type == "base64":
            return {"type": "image_url", "image_url": f"data:;base64,{source.data}"}
        if self.type == "document" and source and source.type == "text":
            return {"type": "text", "text": source.data}
        raise unsupported(f"this {self.type} block", "content can be text, a base64 image or a text document")


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block]


class _ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None


class _OutputConfig(Fields):
    format: Json | None = None
    effort: Effort | None = None


class MessageRequest(Generation):
    field_names = {
        "schema": "output_config.format",
        "stop": "stop_sequences",
        "reasoning_budget": "thinking.budget_tokens",
    }

    messages: list[_Message] = Field(min_length=1)
    max_tokens: Count
    system: str | list[_Block] = ""
    stop_sequences: list[str] = []
    tools: list[Json] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: Json | None = None

    def generation(self) -> Generate:
        system, thinking, effort = _without_billing(self.system), self.thinking, self.output_config.effort
        messages = [{"role": "system", "content": _content(system)}] if system else []
        messages += [each for message in self.messages for each in _messages(message)]
        options = self.options(
            max_tokens=self.max_tokens,
            stop=self.stop_sequences or None,
            schema=schema_of(self.output_config.format or self.output_format, "output_config.format"),
            reasoning_effort=thinking and ("none" if thinking.type == "disabled" else effort or "high"),
            reasoning_budget=thinking.budget_tokens if thinking and thinking.type != "disabled" else None,
            prefill=messages[-1]["role"] == "assistant" or None,
            **self._tool_options(),
        )
        return Generate([messages], options, self.stream, 1, {"reasoning_effort": "none"})

    def _tool_options(self) -> Json:
        """Translate the tools, without the hosted ones.

        A tool with a type of Anthropic's runs there, or has a schema that only its models know.
        """
        choice = self.tool_choice
        own = [tool for tool in self.tools if tool.get("type") in (None, "custom")]
        hosted = [tool for tool in self.tools if tool.get("type") not in (None, "custom")]
        self._ignored += [f"tools.{tool['type']}" for tool in hosted]
        for tool in hosted:
            if (choice.type == "any" and not own) or (
                choice.type == "tool" and choice.name == tool.get("name")
            ):
                raise cannot_force(tool["type"])
        return {
            "tools": [{key: tool.get(key) for key in ("name", "description", "input_schema")} for tool in own]
            or None,
            "tool_choice": {"any": "required", "tool": {"name": choice.name}}.get(choice.type, choice.type),
            "parallel_tool_calls": False if choice.disable_parallel_tool_use else None,
        }

    def writer(self, model: str) -> ReplyWriter:
        return _MessageWriter(model)


class CountRequest(Counting, MessageRequest):
    max_tokens: Count = 0

    def reply(self, model: str, results: list[Any]) -> Json:
        return {"input_tokens": len(results[0])}


def _without_billing(system: str | list[_Block]) -> str | list[_Block]:
    if isinstance(system, str):
        return _BILLING_LINE.sub("", system)
    if system and _BILLING_LINE.match(system[0].text):
        rest = _BILLING_LINE.sub("", system[0].text)
        return [*([_Block(type="text", text=rest)] if rest else []), *system[1:]]
    return system


def _content(content: str | list[_Block]) -> str | list[Json]:
    return content if isinstance(content, str) else text_or_parts([block.part() for block in content])


def _result(block: _Block) -> Json:
    content = _content(block.content)
    if block.is_error:
        content = (
            f"Error: {content}"
            if isinstance(content, str)
            else [{"type": "text", "text": "Error:"}, *content]
        )
    return {"role": "tool", "tool_call_id": block.tool_use_id, "content": content}


def _messages(message: _Message) -> list[Json]:
    """Translate one message.

    Tools' results are blocks of a user's message here, and messages of their own in the library.
    """
    if isinstance(message.content, str):
        return [{"role": message.role, "content": message.content}]
    results, calls, thoughts, rest = [], [], [], []
    for block in message.content:
        if block.type == "tool_result":
            results.append(_result(block))
        elif block.type == "tool_use":
            calls.append({"id": block.id, "name": block.name, "arguments": block.input})
        elif block.type == "thinking":
            thoughts.append(block.thinking)
        elif block.type != "redacted_thinking":
            rest.append(block)
    if results and not (rest or calls or thoughts):
        return results
    turn = {"role": message.role, "content": _content(rest), "tool_calls": calls}
    return [*results, turn | {"reasoning_content": "\n\n".join(thoughts) or None}]


def _event(name: str, /, **fields: Any) -> Event:
    return name, {"type": name, **fields}


def _block(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.value() or {}}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.parts else ""}
    return {"type": "text", "text": block.text}


class _MessageWriter(BlockWriter):
    def begin(self, started: Started) -> Iterator[Event]:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        usage = {"input_tokens": started.prompt_tokens, "output_tokens": 0}
        opening: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        yield _event("message_start", message=self._head | opening)

    def opened(self, block: Block) -> Iterator[Event]:
        yield _event("content_block_start", index=block.index, content_block=_block(block))

    def extended(self, block: Block, text: str, tokens: list[ScoredToken]) -> Iterator[Event]:
        kind, key = _DELTAS[block.kind]
        yield _event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def closed(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            yield _event("content_block_delta", index=block.index, delta=delta)
        yield _event("content_block_stop", index=block.index)

    def keep_alive(self) -> Iterator[Event]:
        yield _event("ping")

    def _outcome(self) -> tuple[Json, Json]:
        assert self.ending
        stop, used = self.ending.stop_string, self.ending.usage
        reason = _STOP_REASONS[self.ending.reason]
        if stop and reason == "end_turn":
            reason = "stop_sequence"
        usage = {
            "input_tokens": used.prompt_tokens - used.cached_tokens,
            "cache_read_input_tokens": used.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": used.completion_tokens,
        }
        return {"stop_reason": reason, "stop_sequence": stop}, usage

    def end(self) -> Iterator[Event]:
        delta, usage = self._outcome()
        yield _event("message_delta", delta=delta, usage=usage)
        yield _event("message_stop")

    def fail(self, refusal: Refusal) -> Iterator[Event]:
        yield "error", refusal.for_anthropic()

    def whole(self) -> Json:
        ending, usage = self._outcome()
        return {**self._head, "content": list(map(_block, self.blocks)), **ending, "usage": usage}
