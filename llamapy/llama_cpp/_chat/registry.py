"""The handlers that a `chat_format` can name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from . import formats
from .handlers import ChatFormatter, FormatterHandler

__all__ = [
    "LlamaChatCompletionHandlerNotFoundException",
    "LlamaChatCompletionHandlerRegistry",
    "get_chat_completion_handler",
    "register_chat_completion_handler",
    "register_chat_format",
]

Handler = Callable[..., Any]
_H = TypeVar("_H", bound=Handler)
_F = TypeVar("_F", bound=ChatFormatter)


class LlamaChatCompletionHandlerNotFoundException(ValueError):
    """No handler has that name."""


class LlamaChatCompletionHandlerRegistry:
    """Every instance has the same handlers."""

    _chat_handlers: ClassVar[dict[str, Handler]] = {
        **{name: each.handler for name, each in formats.FORMATS.items()},
        **dict.fromkeys(
            ("functionary", "functionary-v2", "functionary-v1"), formats.functionary_chat_handler
        ),
        "chatml-function-calling": formats.chatml_function_calling,
    }

    def register_chat_completion_handler(
        self, name: str, chat_handler: Handler, overwrite: bool = False
    ) -> None:
        if name in self._chat_handlers and not overwrite:
            raise ValueError(f"the chat format {name!r} is already registered; overwrite=True replaces it")
        self._chat_handlers[name] = chat_handler

    def unregister_chat_handler(self, name: str) -> None:
        if self._chat_handlers.pop(name, None) is None:
            raise ValueError(f"no chat format {name!r} is registered")

    def get_chat_completion_handler_by_name(self, name: str) -> Handler:
        if name not in self._chat_handlers:
            names = ", ".join(self._chat_handlers)
            raise LlamaChatCompletionHandlerNotFoundException(
                f"there is no chat_format {name!r}; leave it out, or choose from {names}"
            )
        return self._chat_handlers[name]


def get_chat_completion_handler(name: str) -> Handler:
    return LlamaChatCompletionHandlerRegistry().get_chat_completion_handler_by_name(name)


def register_chat_completion_handler(name: str) -> Callable[[_H], _H]:
    def register(handler: _H) -> _H:
        LlamaChatCompletionHandlerRegistry().register_chat_completion_handler(name, handler)
        return handler

    return register


def register_chat_format(name: str) -> Callable[[_F], _F]:
    def register(formatter: _F) -> _F:
        register_chat_completion_handler(name)(FormatterHandler(formatter))
        return formatter

    return register
