"""The two ways to answer a chat: with a template that llamapy renders, or with a program's own formatter."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from ..._wire.refusal import Json
from .._llama.opened import Prompting
from .._llama.sampling import LogitsProcessorList, StoppingCriteriaList, stops_of
from ..llama_grammar import LlamaGrammar
from . import conversions

if TYPE_CHECKING:
    from ..llama import Llama

__all__ = [
    "ChatFormatter",
    "ChatFormatterResponse",
    "LlamaChatCompletionHandler",
    "chat_formatter_to_chat_completion_handler",
]

_FOR_THE_FORMATTER = ("messages", "functions", "function_call", "tools", "tool_choice")


@dataclass
class ChatFormatterResponse:
    """A chat as a prompt. `added_special` says that it has its BOS already."""

    prompt: str
    stop: str | list[str] | None = None
    stopping_criteria: StoppingCriteriaList | None = None
    added_special: bool = False


class ChatFormatter(Protocol):
    def __call__(self, *, messages: list[Any], **kwargs: Any) -> ChatFormatterResponse: ...


class LlamaChatCompletionHandler:
    """Answers `create_chat_completion`. Any function that takes these arguments will do as well."""

    def __call__(
        self,
        llama: Llama,
        messages: list[Any],
        functions: list[Any] | None = None,
        function_call: str | Json | None = None,
        tools: list[Any] | None = None,
        tool_choice: str | Json | None = None,
        temperature: float = 0.2,
        top_p: float = 0.95,
        top_k: int = 40,
        min_p: float = 0.05,
        typical_p: float = 1.0,
        stream: bool = False,
        stop: str | list[str] | None = None,
        response_format: Json | None = None,
        max_tokens: int | None = None,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repeat_penalty: float = 1.1,
        tfs_z: float = 1.0,
        mirostat_mode: int = 0,
        mirostat_tau: float = 5.0,
        mirostat_eta: float = 0.1,
        model: str | None = None,
        logits_processor: LogitsProcessorList | None = None,
        grammar: LlamaGrammar | None = None,
        logprobs: bool | None = None,
        top_logprobs: int | None = None,
        seed: int | None = None,
        logit_bias: dict[int, float] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Complete a chat. Further arguments are variables of the template."""
        given = {name: value for name, value in locals().items() if name not in ("self", "llama", "kwargs")}
        form = response_format and conversions._grammar_for_response_format(response_format)
        given |= {"grammar": form or grammar, "logprobs": (top_logprobs or 0) if logprobs else None}
        del given["response_format"], given["top_logprobs"]
        return self._complete(llama, given, kwargs)

    def _complete(self, llama: Llama, given: Json, variables: Json) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no __call__ of its own")


@dataclass(eq=False)
class TemplateHandler(LlamaChatCompletionHandler):
    """Lets llamapy render the chat, so that users' text stays text, and thoughts and calls are parsed.

    A `template` of None is the file's own, or `fallback` if the file has none.
    """

    template: str | None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    fallback: str | None = None

    def prompting(self, metadata: Mapping[str, str]) -> Prompting:
        return Prompting(self.template or (None if "tokenizer.chat_template" in metadata else self.fallback))

    def _complete(self, llama: Llama, given: Json, variables: Json) -> Any:
        stop = [*stops_of(given["stop"]), *self.stop, *map(llama._model.token_get_text, self.stop_token_ids)]
        return llama._complete_chat(self.prompting(llama.metadata), given | {"stop": stop}, variables)


@dataclass(eq=False)
class FormatterHandler(LlamaChatCompletionHandler):
    """Completes the text that a formatter makes."""

    formatter: ChatFormatter

    def _complete(self, llama: Llama, given: Json, variables: Json) -> Any:
        chat = {name: given.pop(name) for name in _FOR_THE_FORMATTER}
        made, forced = self.formatter(**chat, **variables), _forced_function(chat)
        if forced:
            given["grammar"] = LlamaGrammar.from_json_schema(json.dumps(forced.get("parameters", {})))
        given["stop"] = stops_of(given["stop"]) + stops_of(made.stop)
        tokens = llama.tokenize(made.prompt.encode(), add_bos=not made.added_special, special=True)
        reply = llama.create_completion(prompt=tokens, stopping_criteria=made.stopping_criteria, **given)
        if forced:
            return conversions._convert_completion_to_chat_function(forced["name"], reply, given["stream"])
        return conversions._convert_completion_to_chat(reply, given["stream"])


def chat_formatter_to_chat_completion_handler(chat_formatter: ChatFormatter) -> LlamaChatCompletionHandler:
    return FormatterHandler(chat_formatter)


def _forced_function(chat: Json) -> Json | None:
    """Return the definition of the function that the request names, if it does."""
    choice = chat["tool_choice"] or chat["function_call"]
    if not isinstance(choice, dict):
        return None
    name = choice.get("function", choice)["name"]
    offered = [tool["function"] for tool in chat["tools"] or ()] + list(chat["functions"] or ())
    found: Json | None = next((each for each in offered if each["name"] == name), None)
    if found is None:
        raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
    return found
