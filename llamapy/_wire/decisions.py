"""OpenAI's /v1/decisions, and what TypeSafe's format has in common with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field

import llamapy

from .base import Fields, WireRequest
from .jobs import Decide
from .refusal import Json, invalid, unsupported
from .response_items import InputItem, ItemPart, messages_of

MAX_QUESTIONS, MAX_OPTIONS = 400, 255
MAX_OPTIONS_IN_ALL = 4096


def question_of(field: str, text: Any, options: list[tuple[Any, Any]], ordered: bool) -> llamapy.Question:
    """Make a question from options and their descriptions. A refusal names `field`."""
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise invalid(field, f"it takes 2 to {MAX_OPTIONS} options, not {len(options)}")
    if len(dict(options)) < len(options):
        raise invalid(field, "an option is there twice")
    try:
        return llamapy.Question(text, dict(options), ordered=ordered)
    except (TypeError, ValueError) as error:
        raise invalid(field, str(error)) from None


def deciding(given: Any, questions: Mapping[str, llamapy.Question]) -> Decide:
    if sum(len(question.options) for question in questions.values()) > MAX_OPTIONS_IN_ALL:
        raise invalid(
            "questions", f"they have over {MAX_OPTIONS_IN_ALL:,} options in all, which is the limit"
        )
    return Decide(given, dict(questions))


def confidence_of(answer: llamapy.Answer) -> float:
    """Rate an answer from 0, for even odds, to 1. On a scale, far levels count more against it."""
    shares = list(answer.probabilities.values())
    count, best = len(shares), shares.index(answer.probability)
    if answer.mean is None:
        return max(0.0, (count * answer.probability - 1) / (count - 1))
    spread = sum(share * abs(level - best) for level, share in enumerate(shares))
    even_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return max(0.0, 1 - spread / even_spread)


class _Choice(Fields):
    value: str | bool
    description: str = ""


class _Level(Fields):
    label: str
    description: str = ""


class _Question(Fields):
    type: Literal["predicate", "choice", "score"]
    instructions: str | list[ItemPart]
    name: str | None = None
    choices: list[_Choice] = []
    levels: list[_Level] = []

    def for_library(self, field: str) -> llamapy.Question:
        """Raises `Refusal`."""
        for key, kind in (("choices", "choice"), ("levels", "score")):
            if getattr(self, key) and self.type != kind:
                raise invalid(f"{field}.{key}", f"only a {kind} has {key}, and this is a {self.type}")
        text = self._text(f"{field}.instructions")
        if self.type == "choice":
            options = [(each.value, each.description) for each in self.choices]
            return question_of(f"{field}.choices", text, options, False)
        if self.type == "score":
            return question_of(f"{field}.levels", text, [(e.label, e.description) for e in self.levels], True)
        return llamapy.Question(text)

    def _text(self, field: str) -> str:
        text = self.instructions
        if not isinstance(text, str):
            if any(part.type == "input_image" for part in text):
                raise unsupported(field, "an image belongs in the input")
            text = "\n".join(part.for_library()["text"] for part in text)
        if not text.strip():
            raise invalid(field, "it is empty")
        return text

    def answered(self, answer: llamapy.Answer) -> Json:
        head, pairs = {"type": self.type, "name": self.name}, answer.probabilities.items()
        if self.type == "predicate":
            return head | {"probability": answer.probabilities[True]}
        if self.type == "choice":
            odds = [{"value": value, "probability": share} for value, share in pairs]
            return head | {"choice": answer.value, "confidence": confidence_of(answer), "probabilities": odds}
        odds = [{"value": n, "label": label, "probability": share} for n, (label, share) in enumerate(pairs)]
        return head | {"score": answer.mean, "confidence": confidence_of(answer), "probabilities": odds}


class DecisionRequest(WireRequest):
    input: str | list[InputItem]
    questions: list[_Question] = Field(min_length=1, max_length=MAX_QUESTIONS)

    def job(self) -> Decide:
        questions = {str(n): each.for_library(f"questions.{n}") for n, each in enumerate(self.questions)}
        return deciding(self.input if isinstance(self.input, str) else self._messages(self.input), questions)

    @staticmethod
    def _messages(items: list[InputItem]) -> list[Json]:
        for number, item in enumerate(items):
            if item.type == "message" and item.role not in ("user", "assistant", "system", "developer"):
                raise invalid(f"input.{number}.role", "it must be user, assistant, system or developer")
            if item.type in ("additional_tools", "item_reference"):
                raise unsupported(f"input.{number}.type", f"a decision takes no {item.type}")
        if not (messages := messages_of(items)):
            raise invalid("input", "it has no message")
        return messages

    def reply(self, model: str, results: list[llamapy.Decision]) -> Json:
        (decision,) = results
        answers = [
            each.answered(answer) for each, answer in zip(self.questions, decision.values(), strict=True)
        ]
        usage = {
            "input_tokens": decision.usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": decision.usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": decision.usage.prompt_tokens,
        }
        return {"model": model, "answers": answers, "usage": usage}
