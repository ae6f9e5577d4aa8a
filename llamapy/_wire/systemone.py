"""/v1/systemone, as TypeSafe and llama.cpp's server have it."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, PrivateAttr

import llamapy

from .base import Fields, WireRequest
from .decisions import MAX_QUESTIONS, confidence_of, deciding, question_of
from .jobs import Decide
from .refusal import Json, invalid, unsupported

MAX_IMAGES = 8

Content = str | Json | list[Any]


def _as_text(content: Content) -> str:
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


class _Question(Fields):
    type: Literal["noul", "choice", "score", "box"]
    instructions: Content = ""
    criteria: Json | list[Any] | None = None

    def for_library(self, name: str) -> llamapy.Question:
        """Raises `Refusal`."""
        field, criteria = f"questions.{name}.criteria", self.criteria
        text = self.instructions or name
        if self.type == "box":
            raise unsupported(f"questions.{name}.type", "a box needs a model that locates things")
        if self.type == "score":
            if not isinstance(criteria, list):
                raise invalid(field, "a score needs a list of levels")
            are_words = all(isinstance(each, str) for each in criteria)
            levels: list[Any] = (
                [(each, None) for each in criteria] if are_words else list(enumerate(criteria))
            )
            return question_of(field, text, levels, True)
        if self.type == "choice":
            if not isinstance(criteria, dict):
                raise invalid(field, "a choice needs an object of names and descriptions")
            return question_of(field, text, list(criteria.items()), False)
        if not isinstance(criteria := criteria or {}, dict) or criteria.keys() - {"true", "false"}:
            raise invalid(field, 'a noul takes an object with "true" and "false"')
        return question_of(field, text, [(True, criteria.get("true")), (False, criteria.get("false"))], False)

    def answered(self, answer: llamapy.Answer) -> Json:
        if self.type == "noul":
            return {"type": "noul", "noul": answer.probabilities[True]}
        head = {"type": self.type, "confidence": confidence_of(answer)}
        if self.type == "choice":
            return head | {"choice": answer.value, "probabilities": answer.probabilities}
        legend = {str(level): each for level, each in enumerate(self.criteria or ())}
        shares = dict(zip(legend, answer.probabilities.values(), strict=True))
        return head | {"score": answer.mean, "legend": legend, "probabilities": shares}


class _Asset(Fields):
    data_base64: str | None = None
    part: str | None = None


class SystemOneRequest(WireRequest):
    state: Content
    questions: dict[str, _Question] = Field(min_length=1, max_length=MAX_QUESTIONS)
    assets: dict[str, _Asset] = Field({}, max_length=MAX_IMAGES)
    images: list[str] = Field([], max_length=MAX_IMAGES)  # llama.cpp's
    _files: Mapping[str, bytes] = PrivateAttr({})

    def attach(self, files: Mapping[str, bytes]) -> None:
        self._files = files

    def job(self) -> Decide:
        for name, question in self.questions.items():
            if any(key in question.model_dump_json() for key in self.assets):
                raise unsupported(f"questions.{name}", "an image belongs in the state")
        return deciding(
            self._input(), {name: each.for_library(name) for name, each in self.questions.items()}
        )

    def _input(self) -> Any:
        state = self.state
        if isinstance(state, dict) and state.keys() == {"messages"} and isinstance(state["messages"], list):
            state = state["messages"]
        if not (self.assets or self.images):
            return state
        parts: list[Json] = [{"type": "image_url", "image_url": url} for url in self.images]
        keys = sorted(filter(None, self.assets), key=len, reverse=True)
        pieces = re.split(
            f"({'|'.join(map(re.escape, keys)) or '(?!)'})", _as_text(state), maxsplit=MAX_IMAGES + 1
        )
        if len(pieces) // 2 > MAX_IMAGES:
            raise invalid("state", f"it shows over {MAX_IMAGES} images, which is the limit")
        if unused := self.assets.keys() - pieces[1::2]:
            raise invalid(f"assets.{unused.pop()}", "it is nowhere in the state")
        for number, piece in enumerate(pieces):
            parts.append(self._image(piece) if number % 2 else {"type": "text", "text": piece})
        return parts

    def _image(self, key: str) -> Json:
        asset = self.assets[key]
        if asset.part in self._files:
            return {"type": "image", "image": self._files[asset.part or ""]}
        if asset.part or not asset.data_base64:
            raise invalid(f"assets.{key}", "it has no data_base64, and names no part of the request")
        return {"type": "image", "image": f"data:;base64,{asset.data_base64}"}

    def reply(self, model: str, results: list[llamapy.Decision]) -> Json:
        (decision,) = results
        answers = {name: each.answered(decision[name]) for name, each in self.questions.items()}
        usage = {"input_tokens": decision.usage.prompt_tokens, "output_tokens": 0}
        return {"model": model, "answers": answers, "usage": usage}
