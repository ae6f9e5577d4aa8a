"""Tool calls, as users get them."""

from __future__ import annotations

import inspect
import json
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any


def new_id() -> str:
    return secrets.token_hex(5)[:9]  # Mistral's templates insist on nine letters or digits


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for. Give `id` back as the result message's `tool_call_id`."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_id, compare=False)

    def run(self, tools: Iterable[object]) -> Any:
        """Call the function of this name among `tools`, with its arguments validated and of their own types.

        An `async def` function runs in an event loop of its own. Inside a running loop, use `arun`.
        Raises `LookupError` if there is none, and pydantic's `ValidationError`, which is a `ValueError`.
        """
        import asyncio

        result = self._call(tools)
        if not inspect.iscoroutine(result):
            return result
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            result.close()
            raise TypeError(f"the tool {self.name} is async, and an event loop is running; await call.arun()")
        return asyncio.run(result)

    async def arun(self, tools: Iterable[object]) -> Any:
        """Run the call under asyncio. It awaits an `async def` function, and runs any other on a thread."""
        import asyncio

        result = await asyncio.to_thread(self._call, tools)
        return await result if inspect.isawaitable(result) else result

    def _call(self, tools: Iterable[object]) -> Any:
        from .._grammar.schemas import type_schema

        for tool in tools:
            if callable(tool) and getattr(tool, "__name__", None) == self.name:
                return type_schema.adapter(tool).validate_json(json.dumps(self.arguments))
        raise LookupError(f"no function among the tools is named {self.name}")


@dataclass(frozen=True)
class ToolCallDelta:
    """A part of the call at `index`. Only the first has `id` and `name`. Joined, `arguments` are its JSON."""

    index: int
    id: str | None
    name: str | None
    arguments: str


def as_message(call: ToolCall) -> dict[str, Any]:
    arguments = json.dumps(call.arguments, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
