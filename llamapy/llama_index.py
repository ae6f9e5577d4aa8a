"""An LLM, an embedding and a reranker for LlamaIndex. See docs/frameworks.md."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from typing import Any

import pydantic

import llamapy

from ._frameworks import EmbedderFields, GeneratorFields, VectorFields, name_of
from ._util.extras import needs

with needs("llama-index"):
    from llama_index.core.base.embeddings.base import BaseEmbedding
    from llama_index.core.base.llms import generic_utils, types
    from llama_index.core.base.llms.types import ChatMessage, ChatResponse, CompletionResponse
    from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
    from llama_index.core.llms.function_calling import FunctionCallingLLM
    from llama_index.core.llms.llm import ToolSelection
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle
    from llama_index.core.tools import BaseTool

__all__ = ["Llamapy", "LlamapyEmbedding", "LlamapyRerank"]

_ROLES = {"function": "tool", "chatbot": "assistant", "model": "assistant"}
_REPLY_ROOM = 256  # tokens that LlamaIndex leaves for a reply, if there is no max_tokens


class Llamapy(GeneratorFields, FunctionCallingLLM):
    """A LlamaIndex LLM.

    `model` is a path, a hub name or an open `Model`. Calls take any option of `Context.generate`.
    """

    model_config = pydantic.ConfigDict(extra="forbid")

    @classmethod
    def class_name(cls) -> str:
        return "Llamapy"

    @property
    def metadata(self) -> types.LLMMetadata:
        context = self.context
        is_chat = context.model.chat_template is not None
        return types.LLMMetadata(
            context_window=context.max_length,
            num_output=self.max_tokens or _REPLY_ROOM,
            is_chat_model=is_chat,
            is_function_calling_model=is_chat,
            model_name=name_of(self.model),
        )

    def to_payload(self) -> dict[str, Any]:
        """Return what callbacks are told.

        LlamaIndex's own would read `metadata`, and so load on the event loop.
        """
        return {"class_name": self.class_name(), "model_name": name_of(self.model)}

    def _prompt(self, prompt: str, formatted: bool) -> llamapy.Prompt:
        is_raw = formatted or self.context.model.chat_template is None
        return prompt if is_raw else [{"role": "user", "content": prompt}]

    async def _acontext(self) -> llamapy.Context:
        """Open the context on a thread, since the first use downloads and loads."""
        return await asyncio.to_thread(lambda: self.context)

    async def _aprompt(self, prompt: str, formatted: bool) -> llamapy.Prompt:
        return await asyncio.to_thread(self._prompt, prompt, formatted)

    def _whole(self, prompt: llamapy.Prompt, options: dict[str, Any]) -> ChatResponse:
        return _finished(self.context.generate(prompt, **self._options_with(options)))

    async def _awhole(self, prompt: llamapy.Prompt, options: dict[str, Any]) -> ChatResponse:
        return _finished(await (await self._acontext()).agenerate(prompt, **self._options_with(options)))

    def _streamed(self, prompt: llamapy.Prompt, options: dict[str, Any]) -> types.ChatResponseGen:
        with self.context.stream(prompt, **self._options_with(options)) as stream:
            growing = _Growing(stream)
            yield from map(growing.add, stream)

    async def _astreamed(self, prompt: llamapy.Prompt, options: dict[str, Any]) -> types.ChatResponseAsyncGen:
        async with (await self._acontext()).astream(prompt, **self._options_with(options)) as stream:
            growing = _Growing(stream)
            async for chunk in stream:
                yield growing.add(chunk)

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return self._whole(list(map(_for_core, messages)), kwargs)

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return await self._awhole(list(map(_for_core, messages)), kwargs)

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> types.ChatResponseGen:
        return self._streamed(list(map(_for_core, messages)), kwargs)

    @llm_chat_callback()
    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> types.ChatResponseAsyncGen:
        return self._astreamed(list(map(_for_core, messages)), kwargs)

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        reply = self._whole(self._prompt(prompt, formatted), kwargs)
        return generic_utils.chat_response_to_completion_response(reply)

    @llm_completion_callback()
    async def acomplete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        reply = await self._awhole(await self._aprompt(prompt, formatted), kwargs)
        return generic_utils.chat_response_to_completion_response(reply)

    @llm_completion_callback()
    def stream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> types.CompletionResponseGen:
        replies = self._streamed(self._prompt(prompt, formatted), kwargs)
        return generic_utils.stream_chat_response_to_completion_response(replies)

    @llm_completion_callback()
    async def astream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> types.CompletionResponseAsyncGen:
        replies = self._astreamed(await self._aprompt(prompt, formatted), kwargs)
        return generic_utils.astream_chat_response_to_completion_response(replies)

    # These three read `metadata` before they call the methods above.
    async def apredict(self, *args: Any, **kwargs: Any) -> Any:
        await self._acontext()
        return await super().apredict(*args, **kwargs)

    async def astream(self, *args: Any, **kwargs: Any) -> Any:
        await self._acontext()
        return await super().astream(*args, **kwargs)

    async def astructured_predict(self, *args: Any, **kwargs: Any) -> Any:
        await self._acontext()
        return await super().astructured_predict(*args, **kwargs)

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        **kwargs: Any,
    ) -> dict[str, Any]:
        messages = list(chat_history or [])
        if user_msg:
            messages.append(ChatMessage(user_msg) if isinstance(user_msg, str) else user_msg)
        return {
            "messages": messages,
            "tools": [tool.metadata.to_openai_tool(skip_length_check=True) for tool in tools],
            "parallel_tool_calls": allow_parallel_tool_calls,
            **kwargs,
            "tool_choice": kwargs.get("tool_choice") or ("required" if tool_required else None),
        }

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        calls = [block for block in response.message.blocks if isinstance(block, types.ToolCallBlock)]
        if error_on_no_tool_call and not calls:
            raise ValueError("the model called no tool; tool_required=True makes it")
        return list(map(_selection, calls))


def _selection(call: types.ToolCallBlock) -> ToolSelection:
    arguments = json.loads(call.tool_kwargs) if isinstance(call.tool_kwargs, str) else call.tool_kwargs
    return ToolSelection(tool_id=call.tool_call_id or "", tool_name=call.tool_name, tool_kwargs=arguments)


def _medium(block: types.ImageBlock | types.AudioBlock) -> dict[str, Any]:
    """Translate an image or a sound.

    LlamaIndex itself would fetch a URL. The core refuses any but a data: URL.
    """
    kind = block.block_type
    if block.url and not (getattr(block, kind) or block.path):
        return {"type": kind, kind: str(block.url)}
    return {"type": kind, kind: getattr(block, f"resolve_{kind}")().read()}


def _for_core(message: ChatMessage) -> dict[str, Any]:
    parts, calls, thoughts = [], [], []
    for block in message.blocks:
        if isinstance(block, types.TextBlock):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, types.ImageBlock | types.AudioBlock):
            parts.append(_medium(block))
        elif isinstance(block, types.ToolCallBlock):
            calls.append({"id": block.tool_call_id, "name": block.tool_name, "arguments": block.tool_kwargs})
        elif isinstance(block, types.ThinkingBlock):
            thoughts.append(block.content or "")
        elif not isinstance(block, types.CachePoint):
            raise ValueError(f"a message can hold text, images and audio, but not a {block.block_type}")
    is_text = all(part["type"] == "text" for part in parts)
    return {
        "role": _ROLES.get(message.role.value, message.role.value),
        "content": "\n".join(part["text"] for part in parts) if is_text else parts,
        "reasoning_content": "\n\n".join(thoughts) or None,
        "tool_calls": calls,
        "tool_call_id": message.additional_kwargs.get("tool_call_id"),
    }


def _message(text: str, reasoning: str | None, calls: Sequence[llamapy.ToolCall] = ()) -> ChatMessage:
    blocks: list[Any] = [types.ThinkingBlock(content=reasoning)] if reasoning else []
    blocks += [types.TextBlock(text=text)] if text or not calls else []
    blocks += [
        types.ToolCallBlock(tool_call_id=c.id, tool_name=c.name, tool_kwargs=c.arguments) for c in calls
    ]
    return ChatMessage(role="assistant", blocks=blocks)


def _finished(reply: llamapy.Completion) -> ChatResponse:
    used = {"prompt_tokens": reply.usage.prompt_tokens, "completion_tokens": reply.usage.completion_tokens}
    raw = {"usage": used, "finish_reason": reply.finish_reason}
    return ChatResponse(message=_message(reply.text, reply.reasoning, reply.tool_calls), raw=raw)


class _Growing:
    """Builds a stream's responses, each of which holds the whole message so far."""

    def __init__(self, stream: llamapy.Stream | llamapy.AsyncStream) -> None:
        self._stream, self._text, self._reasoning = stream, "", ""

    def add(self, chunk: llamapy.Chunk) -> ChatResponse:
        self._text += chunk.text
        self._reasoning += chunk.reasoning
        if chunk.finish_reason:
            response = _finished(self._stream.completion)
        else:
            response = ChatResponse(message=_message(self._text, self._reasoning))
        response.delta = chunk.text
        if chunk.reasoning:
            response.additional_kwargs["thinking_delta"] = chunk.reasoning
        return response


class LlamapyEmbedding(VectorFields, BaseEmbedding):
    """A LlamaIndex embedding model. `model` is a path, a hub name or an open `Model`."""

    model_config = pydantic.ConfigDict(extra="forbid")

    embed_batch_size: int = 1024  # the embedder sizes its own batches

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        self.model_name = name_of(self.model)

    @classmethod
    def class_name(cls) -> str:
        return "LlamapyEmbedding"

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._vectors(query, "query")[0]

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return (await self._avectors(query, "query"))[0]

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    async def _aget_text_embedding(self, text: str) -> list[float]:
        return (await self._aget_text_embeddings([text]))[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return self._vectors(texts, "document")

    async def _aget_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return await self._avectors(texts, "document")


class LlamapyRerank(EmbedderFields, BaseNodePostprocessor):
    """Keeps the `top_n` nodes that a cross-encoder scores highest, with those scores."""

    model_config = pydantic.ConfigDict(extra="forbid")

    top_n: int = 2

    @classmethod
    def class_name(cls) -> str:
        return "LlamapyRerank"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise ValueError("reranking needs a query")
        texts = [each.node.get_content(MetadataMode.EMBED) for each in nodes]
        scores = self.embedder.rerank(query_bundle.query_str, texts).tolist()
        best = sorted(range(len(nodes)), key=lambda index: -scores[index])[: self.top_n]
        return [NodeWithScore(node=nodes[index].node, score=scores[index]) for index in best]
