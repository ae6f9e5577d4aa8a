"""The items that make up a conversation in OpenAI's /v1/responses, and the messages that they stand for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal

from .base import Fields, text_or_parts
from .refusal import Json, invalid
from .toolbox import ClientTool


class ItemPart(Fields):
    type: Literal[
        "input_text", "output_text", "refusal", "input_image", "input_json", "reasoning_text", "summary_text"
    ]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    data: Json | list[Any] | None = None

    def for_library(self) -> Json:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": self.image_url}
        if self.type == "input_json":
            return {"type": "text", "text": json.dumps(self.data, ensure_ascii=False)}
        return {"type": "text", "text": self.text or self.refusal}


class InputItem(Fields):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "additional_tools",
        "item_reference",
    ] = "message"
    id: str = ""
    role: str = ""
    content: str | list[ItemPart] = ""
    summary: list[ItemPart] = []
    call_id: str | None = None
    name: str = ""
    namespace: str | None = None
    arguments: str = ""
    input: str = ""
    output: str | list[ItemPart] = ""
    tools: list[Json] = []

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    def call(self) -> Json:
        arguments = {"input": self.input} if self.type == "custom_tool_call" else self.arguments
        return {
            "id": self.call_id,
            "name": ClientTool(self.name, self.namespace).for_model,
            "arguments": arguments,
        }


def _content(content: str | list[ItemPart]) -> str | list[Json]:
    return content if isinstance(content, str) else text_or_parts([part.for_library() for part in content])


def messages_of(items: list[InputItem]) -> list[Json]:
    """Join items into messages. The reasoning, the text and the calls of one turn come as separate items."""
    messages: list[Json] = []

    def turn(must_lack: tuple[str, ...] = ()) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(last.get(key) for key in must_lack):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in items:
        if item.type in ("function_call", "custom_tool_call"):
            turn().setdefault("tool_calls", []).append(item.call())
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif item.type == "reasoning":
            parts = item.content if item.content and isinstance(item.content, list) else item.summary
            if thought := "\n\n".join(part.text for part in parts):
                turn(("content", "tool_calls", "reasoning_content"))["reasoning_content"] = thought
        elif item.role == "assistant":
            turn(("content",))["content"] = _content(item.content)
        elif item.type == "message":
            messages.append({"role": item.role, "content": _content(item.content)})
    return messages


def page_of(response_id: str, items: list[Json], query: Mapping[str, str]) -> Json:
    """List some of a response's input items, by default the last first. Raises `Refusal`."""
    order, limit, after = query.get("order", "desc"), query.get("limit", "20"), query.get("after")
    if order not in ("asc", "desc"):
        raise invalid("order", "it must be asc or desc")
    if limit not in map(str, range(1, 101)):
        raise invalid("limit", "it must be from 1 to 100")
    key = response_id.partition("_")[2]
    listed = [_as_listed(item, f"in_{key}{number}") for number, item in enumerate(items)]
    listed = listed if order == "asc" else listed[::-1]
    ids = [None, *(item["id"] for item in listed)]
    if after not in ids:
        raise invalid("after", "no item has that id")
    rest = listed[ids.index(after) :]
    data = rest[: int(limit)]
    ends = {"first_id": data[0]["id"] if data else "", "last_id": data[-1]["id"] if data else ""}
    return {"object": "list", "data": data, **ends, "has_more": len(rest) > len(data)}


def _as_listed(given: Json, new_id: str) -> Json:
    item = {"type": "message", "status": "completed", **given, "id": given.get("id") or new_id}
    if item["type"] != "message":
        return item
    content, kind = (
        item.get("content", ""),
        "output_text" if item.get("role") == "assistant" else "input_text",
    )
    usual: Json = {"output_text": {"annotations": []}, "input_image": {"detail": "auto"}}
    parts = [{"type": kind, "text": content}] if isinstance(content, str) else content
    return item | {"content": [usual.get(part["type"], {}) | part for part in parts]}
