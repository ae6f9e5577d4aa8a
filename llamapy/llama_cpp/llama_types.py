"""The shapes of requests and results, which are plain dicts."""

from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

JsonType = Any


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class _Result(TypedDict):
    id: str
    object: str
    created: int
    model: str
    usage: NotRequired[CompletionUsage]  # a chunk has none


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    text_offset: list[int]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None


class CreateCompletionResponse(_Result):
    choices: list[CompletionChoice]


class ChatCompletionResponseFunctionCall(TypedDict):
    name: str
    arguments: str


class ChatCompletionMessageToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: ChatCompletionResponseFunctionCall


class ChatCompletionRequestMessage(TypedDict, total=False):
    role: str
    content: Any
    name: str
    reasoning_content: str
    tool_calls: list[ChatCompletionMessageToolCall]
    tool_call_id: str
    function_call: ChatCompletionResponseFunctionCall


class ChatCompletionRequestMessageContentPartImageImageUrl(TypedDict):
    url: str
    detail: NotRequired[str]


class ChatCompletionRequestMessageContentPart(TypedDict, total=False):
    type: Literal["text", "image_url"]
    text: str
    image_url: str | ChatCompletionRequestMessageContentPartImageImageUrl


class ChatCompletionTopLogprobToken(TypedDict):
    token: str
    logprob: float
    bytes: list[int] | None


class ChatCompletionLogprobToken(ChatCompletionTopLogprobToken):
    top_logprobs: list[ChatCompletionTopLogprobToken]


class ChatCompletionLogprobs(TypedDict):
    content: list[ChatCompletionLogprobToken]
    refusal: None


class ChatCompletionMessageToolCallChunk(TypedDict):
    index: int
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: dict[str, str]


class ChatCompletionStreamResponseDelta(TypedDict, total=False):
    role: str
    content: str
    reasoning_content: str
    tool_calls: list[ChatCompletionMessageToolCallChunk]
    function_call: dict[str, str]


class ChatCompletionResponseChoice(TypedDict):
    index: int
    message: ChatCompletionRequestMessage
    logprobs: ChatCompletionLogprobs | None
    finish_reason: str | None


class CreateChatCompletionResponse(_Result):
    choices: list[ChatCompletionResponseChoice]


class ChatCompletionStreamResponseChoice(TypedDict):
    index: int
    delta: ChatCompletionStreamResponseDelta
    logprobs: ChatCompletionLogprobs | None
    finish_reason: str | None


class CreateChatCompletionStreamResponse(_Result):
    choices: list[ChatCompletionStreamResponseChoice]


class ChatCompletionFunction(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: dict[str, Any]


class ChatCompletionFunctionCallOption(TypedDict):
    name: str


class ChatCompletionTool(TypedDict):
    type: Literal["function"]
    function: ChatCompletionFunction


class ChatCompletionRequestResponseFormat(TypedDict):
    type: Literal["text", "json_object"]
    schema: NotRequired[dict[str, Any]]


class Embedding(TypedDict):
    index: int
    object: str
    embedding: list[float] | list[list[float]]


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class CreateEmbeddingResponse(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


Completion = CompletionChunk = CreateCompletionStreamResponse = CreateCompletionResponse
ChatCompletion, ChatCompletionChoice = CreateChatCompletionResponse, ChatCompletionResponseChoice
ChatCompletionChunk = ChatCompletionStreamResponse = CreateChatCompletionStreamResponse
ChatCompletionChunkChoice = ChatCompletionStreamResponseChoice
ChatCompletionMessage = ChatCompletionResponseMessage = ChatCompletionRequestMessage
ChatCompletionRequestSystemMessage = ChatCompletionRequestUserMessage = ChatCompletionRequestMessage
ChatCompletionRequestAssistantMessage = ChatCompletionRequestToolMessage = ChatCompletionRequestMessage
ChatCompletionRequestMessageContentPartText = ChatCompletionRequestMessageContentPart
ChatCompletionRequestMessageContentPartImage = ChatCompletionRequestMessageContentPart
ChatCompletionMessageToolCallFunction = ChatCompletionFunctionCall = ChatCompletionResponseFunctionCall
ChatCompletionToolFunction = ChatCompletionFunctions = ChatCompletionFunction
ChatCompletionToolChoiceOption = ChatCompletionRequestFunctionCall = str | dict[str, Any]
ChatCompletionRequestFunctionMessage = ChatCompletionRequestMessage
ChatCompletionChunkDelta = ChatCompletionStreamResponseDelta
ChatCompletionChunkDeltaEmpty = ChatCompletionStreamResponseDeltaEmpty = ChatCompletionStreamResponseDelta
ChatCompletionMessageToolCalls = list[ChatCompletionMessageToolCall]
ChatCompletionFunctionParameters = ChatCompletionNamedToolChoice = dict[str, Any]
ChatCompletionMessageToolCallChunkFunction = ChatCompletionResponseFunctionCall
ChatCompletionStreamResponseDeltaFunctionCall = ChatCompletionResponseFunctionCall
ChatCompletionRequestAssistantMessageFunctionCall = ChatCompletionResponseFunctionCall
ChatCompletionRequestFunctionCallOption = ChatCompletionNamedToolChoiceFunction = (
    ChatCompletionFunctionCallOption
)
ChatCompletionResponseFunction = ChatCompletionFunction
EmbeddingData = Embedding

__all__ = [
    name
    for name in list(globals())
    if "Completion" in name or name.endswith("JsonType") or "Embedding" in name
]
