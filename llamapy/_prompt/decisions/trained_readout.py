"""Asks a model that was trained for decisions, as its file says: by the logits of its options' labels."""

from __future__ import annotations

import itertools
import json
import math
import string
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._safe.spans import Medium
from ..._util.errors import Error, TemplateError
from ..._util.plain_data import plain
from ..._util.prefixes import common_prefix
from ..encoder import Encoder
from ..lengths import check_fits, refuse_if_far_too_long
from ..media import parts
from ..sandbox import MAX_OUTPUT
from .inputs import Subject
from .questions import Question, as_text, kind_of, word_of
from .readout import Odds, Probe, Scores, softmax

_TEMPLATE = "tokenizer.chat_template.systemone"
_TYPES = {"yes or no": "noul", "choice": "choice", "scale": "score"}
_CAPITALS = string.ascii_uppercase
_LABELS = {
    "openjev": [*_CAPITALS, *string.ascii_lowercase],
    "lev": [*_CAPITALS, *map("".join, itertools.product(_CAPITALS, repeat=2))],
}
# A file can have a temperature for each of these groups of questions, by their most options.
_GROUPS = {
    "openjev": {2: "2", 5: "3_5", 10: "6_10", math.inf: "11"},
    "lev": {8: "small", 26: "mid", math.inf: "large"},
}
_MOST_LABELS = 255
_N_RATINGS = 9  # with which lev answers a question of yes or no, from "certainly no"


def decision_settings(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a file's `decision` metadata, without the start of each key."""
    prefix = f"{metadata.get('general.architecture')}.decision."
    return {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}


def check_decision_type(metadata: Mapping[str, str]) -> None:
    """Raise `Error` for a model whose decisions come from a head of its own."""
    settings = decision_settings(metadata)
    if settings and settings.get("type") not in _LABELS:
        name = settings.get("type") or metadata.get("general.architecture")
        raise Error(
            f"this is a decision model of the type {name!r}, which llamapy cannot read. "
            f"It reads {' and '.join(_LABELS)}, and any chat model."
        )


class TrainedReadout:
    baselines = ()

    def __init__(
        self, encoder: Encoder, metadata: Mapping[str, str], questions: Mapping[str, Question], limit: int
    ) -> None:
        check_decision_type(metadata)
        if _TEMPLATE not in metadata:
            raise TemplateError('this decision model lacks its "systemone" template')
        self._settings, self._questions, self._limit = decision_settings(metadata), questions, limit
        self._type = self._settings["type"]
        self._encoder = Encoder(encoder.vocab, {}, metadata[_TEMPLATE], encoder.projection)
        self._template = self._encoder.bare_template()
        spelled = ((label, encoder.vocab.tokenize(label, False, False)) for label in _LABELS[self._type])
        self._labels = [(label, tokens) for label, tokens in spelled if len(tokens) == 1][:_MOST_LABELS]
        if self._type == "openjev" and len(self._labels) < len(_LABELS["openjev"]):
            raise Error("this decision model's labels are not one token each")
        for name, question in questions.items():
            if len(question.options) > len(self._labels):
                raise ValueError(
                    f"the question {name!r:.80} has {len(question.options)} options, and this model takes "
                    f"{len(self._labels)}"
                )

    def _is_rated(self, question: Question) -> bool:
        return self._type == "lev" and kind_of(question) == "yes or no"

    def _orders(self, question: Question) -> list[list[int]]:
        """List the orders in which the model sees the options. lev sees choices both ways round."""
        order, kind = list(range(len(question.options))), kind_of(question)
        if kind == "yes or no":
            return [sorted(order, key=question.options.__getitem__, reverse=self._type == "openjev")]
        return [order, order[::-1]] if self._type == "lev" and kind == "choice" else [order]

    def probes(self, subject: Subject) -> Iterator[Probe]:
        media: list[Medium] = []
        state, slots = _state_of(subject, media)
        refuse_if_far_too_long(self._encoder.vocab, [as_text(state)], self._limit)
        asked = [(*pair, order) for pair in self._questions.items() for order in self._orders(pair[1])]

        def prompt(name: str, question: Question, order: list[int]) -> list[int]:
            data = {
                "id": name,
                "type": _TYPES[kind_of(question)],
                "instructions": question.text,
                "state": state,
            }
            data["options"] = [self._described(question, number, place) for place, number in enumerate(order)]
            data = json.loads(json.dumps(data, sort_keys=True)) if self._type == "lev" else data
            tokens = self._encoder.encode(self._template.fill(data | {"images": slots}), media)
            check_fits(len(tokens) + 1, self._limit, "input with a question")
            return tokens

        def labels(question: Question) -> list[list[int]]:
            count = _N_RATINGS if self._is_rated(question) else len(question.options)
            return [tokens for _, tokens in self._labels[:count]]

        n_shared = common_prefix(prompt(*asked[0]), prompt(*asked[-1]))
        return (Probe(prompt(*each), labels(each[1]), n_shared) for each in asked)

    def _described(self, question: Question, number: int, place: int) -> dict[str, Any]:
        option, kind = question.options[number], kind_of(question)
        key, description = word_of(option), question.descriptions.get(option)
        if kind == "yes or no":
            key = json.dumps(option)
        elif kind == "scale":
            key, description = str(number), description or key
        label = {"label": self._labels[place][0]} if self._type == "lev" else {}
        return {"key": key, "description": description, **label}

    def _temperature(self, question: Question) -> float:
        name = f"temperature.{_TYPES[kind_of(question)]}"
        group = next(group for most, group in _GROUPS[self._type].items() if len(question.options) <= most)
        temperature = float(self._settings.get(f"{name}.{group}") or self._settings.get(name) or 1)
        if not temperature > 0:
            raise Error(f"this decision model's {name} is {temperature}")
        return temperature

    def odds(self, scores: Any, baselines: Any) -> Iterator[Odds]:
        unread: Iterator[Scores] = iter(scores)
        for question in self._questions.values():
            temperature = self._temperature(question)
            if self._is_rated(question):
                yes = softmax(next(unread) / temperature) @ np.linspace(0, 1, _N_RATINGS)
                yield Odds(np.where(question.options, yes, 1 - yes), None)
            else:
                each = [next(unread)[np.argsort(order)] for order in self._orders(question)]
                yield Odds(np.mean([softmax(logprobs / temperature) for logprobs in each], axis=0), each[0])


def _state_of(subject: Subject, media: list[Medium]) -> tuple[Any, list[str]]:
    """Return an input without its images, and their slots."""
    slots: list[str] = []

    def without_media(content: Any) -> Any:
        if not isinstance(content, list | tuple):
            return content
        slots.extend(parts.take(part, "the input", media) for part in content if parts.is_medium(part))
        return [part for part in content if not parts.is_medium(part)]

    state = subject.data
    if subject.parts:
        state = "".join(part["text"] for part in without_media(subject.parts))
    elif subject.messages:
        state = [
            {key: without_media(value) if key == "content" else value for key, value in message.items()}
            for message in subject.messages
        ]
    return plain("the input", state, MAX_OUTPUT), slots
