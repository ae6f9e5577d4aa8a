"""Formatters that render a chat with Jinja, or with a tokenizer of transformers."""

from __future__ import annotations

import json
import os
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from ..._wire.refusal import Json
from .._llama.sampling import StoppingCriteriaList, stops_of
from ..llama_tokenizer import LlamaHFTokenizer
from .handlers import (
    ChatFormatter,
    ChatFormatterResponse,
    FormatterHandler,
    LlamaChatCompletionHandler,
    TemplateHandler,
)

__all__ = [
    "Jinja2ChatFormatter",
    "hf_autotokenizer_to_chat_completion_handler",
    "hf_autotokenizer_to_chat_formatter",
    "hf_tokenizer_config_to_chat_completion_handler",
    "hf_tokenizer_config_to_chat_formatter",
]


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class Jinja2ChatFormatter:
    class IgnoreGenerationTags(jinja2.ext.Extension):
        """Renders what is inside `{% generation %}`, which only matters for training."""

        tags = {"generation"}

        def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def __init__(
        self,
        template: str,
        eos_token: str,
        bos_token: str,
        add_generation_prompt: bool = True,
        stop_token_ids: list[int] | None = None,
    ) -> None:
        self.template, self.eos_token, self.bos_token = template, eos_token, bos_token
        self.add_generation_prompt = add_generation_prompt
        self.stop_token_ids = None if stop_token_ids is None else set(stop_token_ids)
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[self.IgnoreGenerationTags, jinja2.ext.loopcontrols],
        )
        environment.filters["tojson"] = self.tojson
        environment.globals |= {"raise_exception": _raise_exception, "strftime_now": self.strftime_now}
        self._compiled = environment.from_string(template)

    @staticmethod
    def strftime_now(f: str) -> str:
        return datetime.now().strftime(f)

    @staticmethod
    def tojson(
        x: Any,
        ensure_ascii: bool = False,
        indent: int | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        return json.dumps(
            x, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
        )

    def __call__(
        self,
        *,
        messages: list[Any],
        functions: list[Any] | None = None,
        function_call: str | Json | None = None,
        tools: list[Any] | None = None,
        tool_choice: str | Json | None = None,
        **kwargs: Any,
    ) -> ChatFormatterResponse:
        chat = {name: value for name, value in locals().items() if name not in ("self", "kwargs")}
        own = {name: getattr(self, name) for name in ("eos_token", "bos_token", "add_generation_prompt")}
        criteria = StoppingCriteriaList([self._has_ended]) if self.stop_token_ids is not None else None
        return ChatFormatterResponse(
            self._compiled.render(chat | own | kwargs), [self.eos_token], criteria, True
        )

    def _has_ended(self, tokens: Any, _logits: Any) -> bool:
        return tokens[-1] in (self.stop_token_ids or ())

    def to_chat_handler(self) -> LlamaChatCompletionHandler:
        """Hand the template to llamapy, unless this formatter does more than render it for a reply."""
        if type(self).__call__ is not Jinja2ChatFormatter.__call__ or not self.add_generation_prompt:
            return FormatterHandler(self)
        names = "".join(
            f"{{% set {name} = {json.dumps(getattr(self, name) or '', ensure_ascii=False)} %}}"
            for name in ("eos_token", "bos_token")
        )
        ids = tuple(token for token in self.stop_token_ids or () if token >= 0)
        return TemplateHandler(names + self.template, tuple(stops_of(self.eos_token)), ids)


def _from_config(config: Json, add_generation_prompt: bool) -> Jinja2ChatFormatter:
    def text_of(token: Any) -> str:
        return str(token["content"] if isinstance(token, dict) else token or "")

    template = config.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    if not template:
        raise ValueError("the tokenizer's configuration has no chat_template")
    eos, bos = text_of(config.get("eos_token")), text_of(config.get("bos_token"))
    return Jinja2ChatFormatter(template, eos, bos, add_generation_prompt)


def hf_tokenizer_config_to_chat_formatter(
    tokenizer_config: Json, add_generation_prompt: bool = True
) -> ChatFormatter:
    formatter = _from_config(tokenizer_config, add_generation_prompt)

    def format_chat(messages: list[Any], **kwargs: Any) -> ChatFormatterResponse:
        prompt = formatter(messages=messages, **kwargs).prompt
        return ChatFormatterResponse(prompt, stops_of([formatter.eos_token, formatter.bos_token]), None, True)

    return format_chat


def hf_tokenizer_config_to_chat_completion_handler(
    tokenizer_config: Json, add_generation_prompt: bool = True
) -> LlamaChatCompletionHandler:
    return _from_config(tokenizer_config, add_generation_prompt).to_chat_handler()


def hf_autotokenizer_to_chat_formatter(
    pretrained_model_name_or_path: str | os.PathLike[str],
) -> ChatFormatter:
    tokenizer = LlamaHFTokenizer.from_pretrained(os.fspath(pretrained_model_name_or_path)).hf_tokenizer

    def format_chat(messages: list[Any], **kwargs: Any) -> ChatFormatterResponse:
        prompt = tokenizer.apply_chat_template(
            messages, tools=kwargs.get("tools"), tokenize=False, add_generation_prompt=True
        )
        return ChatFormatterResponse(prompt, tokenizer.eos_token, None, True)

    return format_chat


def hf_autotokenizer_to_chat_completion_handler(
    pretrained_model_name_or_path: str | os.PathLike[str],
) -> LlamaChatCompletionHandler:
    return FormatterHandler(hf_autotokenizer_to_chat_formatter(pretrained_model_name_or_path))
