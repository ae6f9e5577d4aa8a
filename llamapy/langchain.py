"""A chat model and embeddings for LangChain. See docs/frameworks.md."""

from __future__ import annotations

import asyncio
import base64
import io
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, Literal, cast

import pydantic
from typing_extensions import Self

import llamapy

from ._frameworks import GeneratorFields, ModelSource, VectorFields, name_of
from ._util.extras import needs

with needs("langchain"):
    import pypdf
    from langchain_core import exceptions, output_parsers, runnables
    from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
    from langchain_core.embeddings import Embeddings
    from langchain_core.language_models import (
        BaseChatModel,
        LangSmithParams,
        LanguageModelInput,
        ModelProfile,
    )
    from langchain_core.messages import (
        AIMessage,
        AIMessageChunk,
        BaseMessage,
        ToolCall,
        ToolCallChunk,
        convert_to_openai_messages,
    )
    from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
    from langchain_core.runnables import Runnable, RunnableConfig
    from langchain_core.tools import BaseTool
    from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
    from langchain_core.utils.json import parse_partial_json
    from langchain_core.utils.pydantic import is_basemodel_subclass

__all__ = ["ChatLlamapy", "LlamapyEmbeddings"]

_THOUGHTS = ("reasoning", "thinking")
_SAID_ELSEWHERE = (*_THOUGHTS, "redacted_thinking", "tool_call", "invalid_tool_call", "function_call")


_PROFILE = dict.fromkeys(
    ("text_inputs", "text_outputs", "tool_calling", "tool_choice", "structured_output"), True
)


def _trained_length(source: ModelSource) -> int | None:
    if isinstance(source, llamapy.Model):
        return source.n_ctx_train
    try:
        file = llamapy.inspect(source)
    except (OSError, llamapy.LoadError):  # it is a folder or a hub name, or loading it will say what is wrong
        return None
    return int(file.metadata.get(f"{file.architecture}.context_length", 0))


class _Overflow(exceptions.ContextOverflowError, llamapy.ContextFullError):
    """LangChain's agents shorten the conversation when they catch the first."""


@contextmanager
def _overflowing() -> Iterator[None]:
    try:
        yield
    except llamapy.ContextFullError as error:
        raise _Overflow(str(error)) from None


class _RefusesCuts(output_parsers.BaseLLMOutputParser[Any]):
    """LangChain's parsers mend JSON that was cut short, and would pass a part for the whole."""

    def parse_result(self, result: list[Any], *, partial: bool = False) -> Any:
        if result[0].message.response_metadata.get("finish_reason") == "length":
            raise exceptions.OutputParserException("the reply was cut short; raise max_tokens or n_ctx")
        return super().parse_result(result, partial=partial)  # type: ignore[safe-super]


class _WholeJson(_RefusesCuts, output_parsers.JsonOutputParser):
    pass


class _WholeObject(_RefusesCuts, output_parsers.PydanticOutputParser[Any]):
    pass


class _WholeCall(_RefusesCuts, output_parsers.JsonOutputKeyToolsParser):
    pass


class _WholeTypedCall(_RefusesCuts, output_parsers.PydanticToolsParser):
    pass


class ChatLlamapy(GeneratorFields, BaseChatModel):
    """A LangChain chat model.

    `model` is a path, a hub name or an open `Model`. Calls take any option of `Context.generate`.
    """

    model_config = pydantic.ConfigDict(extra="forbid")

    streaming: bool = False
    stream_usage: bool = True  # whether a stream's last chunk has the usage

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_network(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Drop the arguments about a network.

        LangChain passes these to any chat model. They are about a connection, and there is none.
        """
        return {name: given[name] for name in given if name not in ("api_key", "timeout", "max_retries")}

    @pydantic.model_validator(mode="after")
    def _with_profile(self) -> Self:
        """Add what is known without a load or a download.

        `_context_of` adds the rest once the model is open.
        """
        if self.profile is None:
            longest = self.context_options.get("n_ctx") or _trained_length(self.model)
            known = {"max_input_tokens": longest} if longest else {}
            self.profile = cast("ModelProfile", _PROFILE | known)
        return self

    def _context_of(self, source: ModelSource) -> llamapy.Context:
        context = super()._context_of(source)
        if self.profile is not None and source == self.model and "image_inputs" not in self.profile:
            takes = context.model.modalities
            self.profile.setdefault("max_input_tokens", context.max_length)
            self.profile.update({"image_inputs": "image" in takes, "audio_inputs": "audio" in takes})
        return context

    @property
    def _llm_type(self) -> str:
        return "llamapy"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        """LangChain's cache of replies goes by these."""
        loading = self.model_dump(include={"model", "quant", "model_options"})
        return loading | {"context_options": repr(self.context_options), "options": self._options_with({})}

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        params = super()._get_ls_params(stop or self.stop, **kwargs)
        return params | {
            "ls_provider": "llamapy",
            "ls_model_name": name_of(kwargs.get("model") or self.model),
        }

    def _request(
        self, given: list[BaseMessage], stop: list[str] | None, options: dict[str, Any]
    ) -> tuple[llamapy.Context, list[dict[str, Any]], dict[str, Any], str]:
        source = options.pop("model", None) or self.model
        options.pop("stream", None)
        options.pop("stream_usage", None)
        if "response_format" in options:  # as OpenAI's model is bound, and as agents ask for a final answer
            form = options.pop("response_format")
            options["schema"] = None if form == {"type": "text"} else form
        options.pop("ls_structured_output_format", None)
        chat = [each for message in given for each in _for_core(message)]
        return self._context_of(source), chat, self._options_with(options | {"stop": stop}), name_of(source)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        context, chat, options, name = self._request(messages, stop, kwargs)
        with _overflowing():
            return _result(context.generate(chat, **options), name)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        context, chat, options, name = await asyncio.to_thread(self._request, messages, stop, kwargs)
        with _overflowing():
            return _result(await context.agenerate(chat, **options), name)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        has_usage = kwargs.get("stream_usage", self.stream_usage)
        context, chat, options, name = self._request(messages, stop, kwargs)
        with _overflowing(), context.stream(chat, **options) as stream:
            chunks = _Chunks(stream, name, self.output_version, has_usage)
            for chunk in stream:
                yield from chunks.of(chunk)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        has_usage = kwargs.get("stream_usage", self.stream_usage)
        context, chat, options, name = await asyncio.to_thread(self._request, messages, stop, kwargs)
        with _overflowing():
            async with context.astream(chat, **options) as stream:
                chunks = _Chunks(stream, name, self.output_version, has_usage)
                async for chunk in stream:
                    for each in chunks.of(chunk):
                        yield each

    def batch(
        self,
        inputs: list[LanguageModelInput],
        config: RunnableConfig | list[RunnableConfig] | None = None,
        **kwargs: Any,
    ) -> list[AIMessage]:
        """Run a batch on enough threads to keep the context's own full.

        LangChain's number goes by the cores.
        """
        width: RunnableConfig = {"max_concurrency": 2 * self.context.n_seq_max}
        configs = runnables.get_config_list(config, len(inputs))
        return super().batch(
            inputs, [each if each.get("max_concurrency") else each | width for each in configs], **kwargs
        )

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Offer tools. Every call fits its tool's schema, whatever `strict` says."""
        if tool_choice:
            kwargs["tool_choice"] = "required" if tool_choice in ("any", True) else tool_choice
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type | None = None,
        *,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Return a runnable that gives parsed values.

        The reply is held to the schema under every method. Only function_calling shows it to the model.
        """
        if method not in ("json_schema", "function_calling", "json_mode"):
            raise ValueError(f"method must be json_schema, function_calling or json_mode, not {method!r}")
        kwargs["ls_structured_output_format"] = {"kwargs": {"method": method}, "schema": schema}
        is_class = isinstance(schema, type) and is_basemodel_subclass(schema)
        given: Any = schema
        model: Runnable[Any, Any]
        parser: Runnable[Any, Any]
        if schema is None:
            if method != "json_mode":
                raise ValueError('a schema is needed, except with method="json_mode"')
            model, parser = self.bind(schema={"type": "object"}, **kwargs), _WholeJson()
        elif method == "function_calling":
            name = convert_to_openai_tool(schema)["function"]["name"]
            model = self.bind_tools([schema], tool_choice={"name": name}, **kwargs)
            if is_class:
                parser = _WholeTypedCall(tools=[given], first_tool_only=True)
            else:
                parser = _WholeCall(key_name=name, first_tool_only=True)
        else:
            is_plain = isinstance(schema, dict) and not schema.keys() & {
                "function",
                "parameters",
                "input_schema",
            }
            model = self.bind(schema=schema if is_plain else convert_to_json_schema(schema), **kwargs)
            parser = _WholeObject(pydantic_object=given) if is_class else _WholeJson()
        if not include_raw:
            return model | parser
        assign = runnables.RunnablePassthrough.assign
        parsed = assign(parsed=itemgetter("raw") | parser, parsing_error=lambda _: None)
        unparsed = assign(parsed=lambda _: None)
        return runnables.RunnableMap(raw=model) | parsed.with_fallbacks(
            [unparsed], exception_key="parsing_error"
        )

    def get_token_ids(self, text: str) -> list[int]:
        return self.context.model.tokenize(text, add_special=False, parse_special=False)

    def get_num_tokens_from_messages(
        self, messages: list[BaseMessage], tools: Sequence[Any] | None = None
    ) -> int:
        chat = [each for message in messages for each in _for_core(message)]
        offered = [convert_to_openai_tool(tool) for tool in tools or ()]
        return len(self.context.model.chat_tokens(chat, offered or None)) if chat else 0


def _for_core(message: BaseMessage) -> list[dict[str, Any]]:
    """Translate a message. The results that a message holds as blocks come before the rest of it."""
    found = convert_to_openai_messages([message])
    for each in found:
        thoughts = [message.additional_kwargs.get("reasoning_content")]
        if isinstance(blocks := each["content"], list):
            thoughts += [block.get(block["type"]) for block in blocks if block["type"] in _THOUGHTS]
            each["content"] = [_read(block) for block in blocks if block["type"] not in _SAID_ELSEWHERE] or ""
        each["reasoning_content"] = "\n\n".join(dict.fromkeys(filter(None, thoughts))) or None
    return sorted(found, key=lambda each: each["role"] != "tool")


def _read(block: dict[str, Any]) -> dict[str, Any]:
    """Read a file block. No engine takes a PDF, so a model gets its text."""
    header, _, data = block.get("file", {}).get("file_data", "").partition(",")
    if not header.startswith("data:application/pdf;"):
        return block
    try:
        pages = [page.extract_text() for page in pypdf.PdfReader(io.BytesIO(base64.b64decode(data))).pages]
    except pypdf.errors.PyPdfError as error:
        raise ValueError(f"a PDF in a message cannot be read: {error}") from None
    if not "".join(pages).strip():
        raise ValueError("a PDF in a message has no text; send its pages as images")
    return {"type": "text", "text": "\n\n".join(pages)}


def _summary(reply: llamapy.Completion, name: str) -> dict[str, Any]:
    used = reply.usage
    usage = {
        "input_tokens": used.prompt_tokens,
        "output_tokens": used.completion_tokens,
        "total_tokens": used.prompt_tokens + used.completion_tokens,
        "input_token_details": {"cache_read": used.cached_tokens},
    }
    metadata: dict[str, Any] = {"model_name": name, "finish_reason": reply.finish_reason}
    if reply.logprobs is not None:
        metadata["logprobs"] = [vars(each) for each in reply.logprobs]
    return {"usage_metadata": usage, "response_metadata": metadata}


def _thinking(reasoning: str | None) -> dict[str, str]:
    return {"reasoning_content": reasoning} if reasoning else {}


def _result(reply: llamapy.Completion, name: str) -> ChatResult:
    calls = [ToolCall(name=call.name, args=call.arguments, id=call.id) for call in reply.tool_calls]
    said = AIMessage(
        reply.text, tool_calls=calls, additional_kwargs=_thinking(reply.reasoning), **_summary(reply, name)
    )
    return ChatResult(generations=[ChatGeneration(message=said)])


class _Chunks:
    """Turns the chunks of one stream into LangChain's."""

    def __init__(
        self, stream: llamapy.Stream | llamapy.AsyncStream, name: str, version: str | None, has_usage: bool
    ) -> None:
        self._stream, self._name, self._has_usage = stream, name, has_usage
        # Under v1, LangChain numbers the other blocks from 0 too, and joins those with the same number.
        self._first_index = 1000 if version == "v1" else 0
        self._deltas: dict[int, list[llamapy.ToolCallDelta]] = {}  # by the call's index

    def of(self, chunk: llamapy.Chunk) -> Iterator[ChatGenerationChunk]:
        for delta in chunk.tool_call_deltas:
            self._deltas.setdefault(delta.index, []).append(delta)
        deltas, last = chunk.tool_call_deltas, {}
        if chunk.finish_reason:
            deltas = [*deltas, *self._spoilers(chunk.tool_calls)]
            last = _summary(self._stream.completion, self._name) | {"chunk_position": "last"}
            if not self._has_usage:
                del last["usage_metadata"]
        calls = [
            ToolCallChunk(
                index=self._first_index + each.index, id=each.id, name=each.name, args=each.arguments
            )
            for each in deltas
        ]
        if chunk.text or chunk.reasoning or calls or last:
            more: dict[str, Any] = {"additional_kwargs": _thinking(chunk.reasoning), **last}
            yield ChatGenerationChunk(
                message=AIMessageChunk(content=chunk.text, tool_call_chunks=calls, **more)
            )

    def _spoilers(self, whole: list[llamapy.ToolCall]) -> Iterator[llamapy.ToolCallDelta]:
        """End each cut call with a wrong bracket, or LangChain would mend it and take it as valid."""
        for index, deltas in self._deltas.items():
            if all(call.id != deltas[0].id for call in whole):
                begun = "".join(delta.arguments for delta in deltas)
                ending = next(each for each in ("]", "}", '"]', '"}') if _is_past_mending(begun + each))
                yield llamapy.ToolCallDelta(index, None, None, ending)


def _is_past_mending(arguments: str) -> bool:
    try:
        return parse_partial_json(arguments) is None
    except ValueError:
        return True


class LlamapyEmbeddings(VectorFields, Embeddings):
    """A LangChain embedding model. `model` is a path, a hub name or an open `Model`."""

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self._vectors(texts, "document")

    def embed_query(self, text: str) -> list[float]:
        return self._vectors(text, "query")[0]

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        return await self._avectors(texts, "document")

    async def aembed_query(self, text: str) -> list[float]:
        return (await self._avectors(text, "query"))[0]
