"""What a handler needs to make a chat from a completion. The names are llama-cpp-python's private ones."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._wire.refusal import Json
from ..llama_grammar import LlamaGrammar

NO_DELTA = dict.fromkeys(("role", "content", "function_call", "tool_calls"))  # a forced call's have every key


def _grammar_for_json(verbose: bool = False) -> LlamaGrammar:
    return LlamaGrammar.from_json_schema('{"type": "object"}')


def _grammar_for_json_schema(
    schema: str, verbose: bool = False, fallback_to_json: bool = True
) -> LlamaGrammar:
    return LlamaGrammar.from_json_schema(schema)


def _grammar_for_response_format(response_format: Json, verbose: bool = False) -> LlamaGrammar | None:
    if response_format.get("type") == "text":
        return None
    schema = response_format.get("json_schema", response_format).get("schema")
    return _grammar_for_json() if schema is None else _grammar_for_json_schema(json.dumps(schema))


def _convert_text_completion_logprobs_to_chat(logprobs: Json | None) -> Json | None:
    def entry(token: str, logprob: float | None) -> Json:
        return {"token": token, "logprob": logprob, "bytes": None}

    if logprobs is None:
        return None
    rows = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    content = [
        entry(token, logprob) | {"top_logprobs": [entry(*each) for each in (top or {}).items()]}
        for token, logprob, top in rows
    ]
    return {"content": content, "refusal": None}


def _as_chat(completion: Json, kind: str, **choice: Any) -> Json:
    (old,) = completion["choices"]
    logprobs = _convert_text_completion_logprobs_to_chat(old["logprobs"])
    new = {"index": 0, "logprobs": logprobs, "finish_reason": old["finish_reason"], **choice}
    return completion | {"id": f"chat{completion['id']}", "object": kind, "choices": [new]}


def _convert_text_completion_to_chat(completion: Json) -> Json:
    message = {"role": "assistant", "content": completion["choices"][0]["text"]}
    return _as_chat(completion, "chat.completion", message=message)


def _chat_chunks(chunks: Iterable[Json], opening: Json, choice_of: Callable[[Json], Json]) -> Iterator[Json]:
    kind = "chat.completion.chunk"
    for index, chunk in enumerate(chunks):
        if not index:
            yield _as_chat(chunk, kind, delta=opening, logprobs=None, finish_reason=None)
        yield _as_chat(chunk, kind, **choice_of(chunk))


def _convert_text_completion_chunks_to_chat(chunks: Iterable[Json]) -> Iterator[Json]:
    def choice_of(chunk: Json) -> Json:
        (old,) = chunk["choices"]
        return {"delta": {} if old["finish_reason"] else {"content": old["text"]}}

    return _chat_chunks(chunks, {"role": "assistant"}, choice_of)


def _convert_completion_to_chat(completion_or_chunks: Any, stream: bool = False) -> Any:
    convert = _convert_text_completion_chunks_to_chat if stream else _convert_text_completion_to_chat
    return convert(completion_or_chunks)


def _convert_completion_to_chat_function(tool_name: str, completion_or_chunks: Any, stream: bool) -> Any:
    """Take a completion's text for the arguments of a call. One that was cut short ends with "length"."""

    def call_in(completion: Json, **index: int) -> Json:
        function = {"name": tool_name, "arguments": completion["choices"][0]["text"]}
        call = {**index, "id": f"call__0_{tool_name}_{completion['id']}", "type": "function"}
        return {
            "content": None,
            "function_call": dict(function),
            "tool_calls": [call | {"function": function}],
        }

    def reason_of(completion: Json) -> str:
        return "length" if completion["choices"][0]["finish_reason"] == "length" else "tool_calls"

    def choice_of(chunk: Json) -> Json:
        if chunk["choices"][0]["finish_reason"]:
            return {"delta": dict(NO_DELTA), "finish_reason": reason_of(chunk)}
        return {"delta": NO_DELTA | call_in(chunk, index=0)}

    if stream:
        return _chat_chunks(completion_or_chunks, NO_DELTA | {"role": "assistant"}, choice_of)
    message, reason = {"role": "assistant", **call_in(completion_or_chunks)}, reason_of(completion_or_chunks)
    return _as_chat(completion_or_chunks, "chat.completion", message=message, finish_reason=reason)
