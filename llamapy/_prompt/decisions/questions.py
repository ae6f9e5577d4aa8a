"""Questions and their options, in the forms that users give them."""

from __future__ import annotations

import enum
import json
import numbers
import typing
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from ..._util.options import rows, text
from ..._util.plain_data import plain
from ..sandbox import MAX_OUTPUT

Kind = Literal["yes or no", "choice", "scale"]


class Question:
    """A question for `Context.decide`. Raises `TypeError` and `ValueError`.

    `options` is `bool`, a `Literal`, an `Enum`, a list, or a mapping from each option to its description.
    If they are `ordered`, they are the levels of a scale, the lowest first. A `range` and an `IntEnum` are.
    """

    def __init__(self, text: Any, options: Any = bool, *, ordered: bool | None = None) -> None:
        self.text = plain("the question", text, MAX_OUTPUT)
        if not isinstance(self.text, str | dict | list):
            raise TypeError(f"a question is text, not {type(text).__name__}")
        self.options = _listed(options)
        described = options.items() if isinstance(options, Mapping) else ()
        self.descriptions = {key: plain("a description", each, MAX_OUTPUT) for key, each in described if each}
        is_scale = isinstance(options, range) or all(isinstance(each, enum.IntEnum) for each in self.options)
        self.ordered = is_scale if ordered is None else bool(ordered)
        _check(self.options)

    def __repr__(self) -> str:
        return f"llamapy.Question({self.text!r}, {self.options!r}{', ordered=True' if self.ordered else ''})"


Questions = Mapping[str, Any] | Iterable[Question] | Question


def by_name(given: Questions) -> dict[str, Question]:
    """Name each question. A name that stands for options alone is also the question's text."""
    if isinstance(given, Mapping):
        found = {text("a question's name", name): _named(name, each) for name, each in given.items()}
    else:
        listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if not all(isinstance(each, Question) for each in listed):
            raise TypeError('the questions are a mapping such as {"Is it spam?": bool}, or llamapy.Questions')
        found = {as_text(each.text): each for each in listed}
        if len(found) < len(listed):
            raise ValueError("two questions have the same text; give them names, in a mapping")
    if not found:
        raise ValueError("there are no questions")
    return found


def kind_of(question: Question) -> Kind:
    if question.ordered:
        return "scale"
    return "yes or no" if all(isinstance(each, bool) for each in question.options) else "choice"


def word_of(option: object) -> str:
    """Spell an option as a model reads and writes it."""
    if isinstance(option, enum.Enum):
        return word_of(
            option.value if isinstance(option.value, str) else option.name.lower().replace("_", " ")
        )
    if isinstance(option, bool):
        return "yes" if option else "no"
    if isinstance(option, str):
        return text("an option", option).strip()
    if option is None or (isinstance(option, numbers.Real) and option == option):
        return str(option).lower()
    raise TypeError(f"an option is text, a number, a bool or a member of an Enum, not {option!r:.80}")


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _named(name: str, given: object) -> Question:
    try:
        return given if isinstance(given, Question) else Question(name, given)
    except (TypeError, ValueError) as error:
        raise type(error)(f"the question {name!r:.80}: {error}") from None


def _listed(options: Any) -> list[Any]:
    if options is bool:
        return [True, False]
    if typing.get_origin(options) is Literal:
        return list(typing.get_args(options))
    if isinstance(options, str | bytes) or typing.get_origin(options) or not isinstance(options, Iterable):
        raise TypeError(f"the options are bool, a Literal, an Enum, a list or a mapping, not {options!r:.80}")
    if isinstance(options, set | frozenset):  # their order would change from run to run
        return sorted(options, key=word_of)
    values = options if isinstance(options, Mapping) else rows(options)
    return [each.item() if hasattr(each, "item") and hasattr(each, "dtype") else each for each in values]


def _check(options: list[Any]) -> None:
    words = Counter(map(word_of, options))
    if len(options) < 2:
        raise ValueError(f"a question needs at least 2 options, not {len(options)}")
    if "" in words:
        raise ValueError("an option is empty")
    if len(words) < len(options) or len(set(options)) < len(options):
        raise ValueError(f"the options must differ, and {words.most_common(1)[0][0]!r:.80} is there twice")
