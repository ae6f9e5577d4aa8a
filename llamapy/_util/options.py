"""Options declared once, as annotated `TypedDict` fields, for type checkers, validation, flags and docs."""

from __future__ import annotations

import difflib
import functools
import inspect
import numbers
import textwrap
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar, cast

import numpy as np

from .wording import Wording, worded

_T = TypeVar("_T", bound=Mapping[str, Any])
_V = TypeVar("_V")
_C = TypeVar("_C", bound=type)
_F = TypeVar("_F", bound=Callable[..., Any])

INT32_MAX = 2**31 - 1

_CALLS: dict[type, str] = {}  # each public set of options, and the call that takes it
# What llama-cpp-python and OpenAI call some options.
_OTHER_NAMES = {
    "mirostat_mode": "mirostat",
    "use_mmap": "mmap",
    "use_mlock": "mlock",
    "temp": "temperature",
    "n_predict": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "last_n_tokens_size": "repeat_last_n",
    "top_logprobs": "logprobs",
    "response_format": "schema",
    "chat_format": "chat_template",
    "pooling_type": "pooling",
    "n_threads_batch": "n_threads",
    "lora_path": "adapters",
}
_NOUNS = {bool: "True or False", int: "an integer", float: "a number", str: "a string", type(None): "None"}


@dataclass(frozen=True)
class Option:
    """The default, meaning and range of an option. `help` is a template for `worded`.

    `kinds` comes from the field's annotation.
    """

    default: Any
    help: str
    low: float = 0
    high: float = INT32_MAX
    kinds: tuple[Any, ...] = ()

    @property
    def choices(self) -> tuple[str, ...]:
        literals = (kind for kind in self.kinds if typing.get_origin(kind) is Literal)
        return tuple(choice for kind in literals for choice in typing.get_args(kind))

    @property
    def is_numeric(self) -> bool:
        return int in self.kinds or float in self.kinds

    def check(self, name: str, value: object) -> Any:
        """Return `value` as a plain Python value. What a container holds is for its user to check."""
        if isinstance(value, bool | np.bool_):
            if bool in self.kinds:
                return bool(value)
        elif isinstance(value, numbers.Real):
            if float in self.kinds:
                return number(name, value, self.low, self.high)
            if int in self.kinds:
                return integer(name, value, self.low, self.high)
        elif isinstance(value, str):
            if str in self.kinds or value in self.choices:
                return text(name, value)
            if self.choices:
                raise ValueError(about(name, "must be {}, not {!r}", self._expected(), value))
        elif type in self.kinds and typing.get_origin(value):  # such as list[int]
            return value
        else:
            classes = (typing.get_origin(kind) or kind for kind in self.kinds)
            if any(isinstance(kind, type) and isinstance(value, kind) for kind in classes):
                return value
            if getattr(value, "ndim", None) == 1 and hasattr(value, "tolist"):  # a column serves as a list
                with suppress(TypeError):
                    return self.check(name, value.tolist())
        raise TypeError(about(name, "must be {}, not {}", self._expected(), type(value).__name__))

    def _expected(self) -> str:
        kinds = [typing.get_origin(kind) or kind for kind in self.kinds]
        nouns = [_NOUNS.get(kind) or f"a {kind.__name__}" for kind in kinds if kind is not Literal]
        return " or ".join([*map(repr, self.choices), *nouns])


def about(name: str, problem: str, *values: object) -> Wording:
    """Word a problem with a value. Its `name` is an option's, or else a phrase such as "a token id"."""
    return worded(f"`{{}}` {problem}" if name.isidentifier() else f"{{}} {problem}", name, *values)


def integer(name: str, value: object, low: float = 0, high: float = INT32_MAX) -> int:
    """Check an integer before ctypes can silently wrap it."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(about(name, "must be an integer, not {}", type(value).__name__))
    number(name, value, low, high)
    return int(value)


def number(name: str, value: Any, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(about(name, "must be a number, not {}", type(value).__name__))
    if not low <= cast("float", value) <= high:  # NaN fails too
        raise ValueError(about(name, "must be from {} to {}, not {}", low, high, value))
    return float(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(about(name, "must be a string, not {}", type(value).__name__))
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            about(name, "is not valid Unicode: it has a lone surrogate at {}", error.start)
        ) from None
    return str.__str__(value)


def rows(values: Iterable[_V]) -> Iterable[_V]:
    """Refuse a table or a mapping, whose names would be taken for its values."""
    if isinstance(values, Mapping) or hasattr(values, "columns"):
        raise TypeError(
            f"a {type(values).__name__} would give only its names; pass a list, or one column such as "
            'table["text"]'
        )
    return values


def texts(noun: str, values: str | Iterable[str]) -> list[str]:
    """Check one string or several, and return them as a list."""
    listed = [values] if isinstance(values, str) else rows(values)
    return [text(f"the {noun} at index {index}", value) for index, value in enumerate(listed)]


@functools.cache
def declared(options: type) -> dict[str, Option]:
    found = {}
    for name, hint in typing.get_type_hints(options, include_extras=True).items():
        kind, option = typing.get_args(hint)
        union = typing.get_origin(kind) in (typing.Union, types.UnionType)
        found[name] = replace(option, kinds=typing.get_args(kind) if union else (kind,))
    return found


def options_of(call: str) -> Callable[[_C], _C]:
    """Say which call takes a set of options, so that one given to another call can be pointed there."""

    def decorate(options: _C) -> _C:
        _CALLS[options] = call
        return options

    return decorate


def check_names(options: type, names: Iterable[str]) -> None:
    known = declared(options)
    for name in names:
        if name not in known:
            raise TypeError(f"unknown option {name!r}{_hint(name, known)}")


def _hint(name: str, known: Mapping[str, Option]) -> str:
    ours = _OTHER_NAMES.get(name, name)
    calls = [call for options, call in _CALLS.items() if ours in declared(options)]
    if calls and ours not in known:
        return f" here; {ours} belongs to {' and '.join(calls)}"
    guesses = difflib.get_close_matches(ours, known, n=1)
    return f"; did you mean {guesses[0]!r}?" if guesses else ""


def resolve(options: type[_T], given: Mapping[str, Any]) -> _T:
    """Check `given` and fill in the defaults. Raises `TypeError` and `ValueError`."""
    check_names(options, given)
    known = declared(options)
    resolved = {name: option.default for name, option in known.items()}
    for name, value in given.items():
        resolved[name] = known[name].check(name, value)
    return cast("_T", resolved)


def takes(options: type) -> Callable[[_F], _F]:
    """Spell out a function's `**options` in its signature and docstring, for `help()` and completion."""

    def decorate(function: _F) -> _F:
        signature = inspect.signature(function)
        named = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for name, option in declared(options).items():
            named.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default))
        cast("Any", function).__signature__ = signature.replace(parameters=named)
        function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n\n{_explained(options)}".lstrip()
        return function

    return decorate


@functools.cache
def _explained(options: type) -> str:
    lines = (
        f"{name}={option.default!r}: {worded(option.help)}" for name, option in declared(options).items()
    )
    wrapped = (
        textwrap.fill(line, 100, initial_indent="    ", subsequent_indent="        ") for line in lines
    )
    return "\n".join(["Options:", *wrapped])
