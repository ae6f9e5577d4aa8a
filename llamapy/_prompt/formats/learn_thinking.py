"""Learns which of a template's variables turn thinking on and off, and which efforts they take."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..._util.thinking import BUDGETS, steers_thinking

Effort = Literal["none", "minimal", "low", "medium", "high", "max"]
Variables = Mapping[str, Any]
Render = Callable[[Variables], str | None]  # a prompt under these variables, or None if they are refused

_LADDER = ("minimal", "low", "medium", "high", "xhigh", "max")
_USUAL_SWITCHES = ("enable_thinking", "thinking")  # clients send these, whatever the model
_SWITCH_WORDS = (("thinking", "chat"), ("enabled", "disabled"), ("on", "off"), ("think", "no_think"))
_OFF_WORDS = ("none", "no_think", "off")
_NONSENSE = "zqxeffort"

_NEGATED = re.compile("^(?:no|non|disable|skip)_")


@dataclass(frozen=True)
class Thinking:
    """The variables that turn thinking `on` and `off`, and those for each effort that the template takes."""

    on: Variables
    off: Variables
    efforts: Mapping[str, Variables]

    def variables(self, effort: Effort | None, given: Variables) -> dict[str, Any]:
        """Return the variables for an effort, under those that the user has `given`."""
        switched = [given[name] for name in _USUAL_SWITCHES if isinstance(given.get(name), bool)]
        if effort is None and not switched:
            return dict(given)
        if not (switched[0] if switched else effort != "none"):
            return {**(self.off or self._nearest("minimal")), **given}
        return {**self.on, **(self._nearest(effort) if effort and effort != "none" else {}), **given}

    def budget(self, effort: Effort | None) -> int | None:
        """Say after how many tokens to close a thought, since the template cannot ask for this effort."""
        return BUDGETS.get(effort or "") if effort == "none" or not self.efforts else None

    def _nearest(self, effort: str) -> Variables:
        """Find the template's nearest effort. Of two that are as near, take the greater."""
        steps = {each: _LADDER.index(each) - _LADDER.index(effort) for each in self.efforts}
        return self.efforts[min(steps, key=lambda each: (abs(steps[each]), -steps[each]))] if steps else {}


def learn_thinking(render: Render, source: str) -> Thinking:
    names = sorted(filter(steers_thinking, set(re.findall(r"\b[a-z_]+\b", source))))
    levels = [name for name in names if re.search("effort|strength|level", name)]
    on: dict[str, Any] = {}
    off: dict[str, Any] = {}
    for name in names:
        if name not in levels and (found := _switch(render, source, name)):
            on[name], off[name] = found

    def thinking(variables: Variables) -> str | None:
        return render({**on, **variables})

    efforts: dict[str, Variables] = {}
    for name in levels:
        word = name.removesuffix("_effort")
        if word in _LADDER and thinking({name: True}) not in (None, thinking({})):  # such as low_effort=True
            efforts |= {word: {name: True}, "high": {}}
        elif word not in _LADDER:
            taken = _words_taken(thinking, source, name)
            efforts |= {each: {name: each} for each in taken if each in _LADDER}
            if (stop := next((each for each in taken if each in _OFF_WORDS), None)) and not off:
                off[name] = stop
    if efforts and not on and render({}) == render(off) and off:  # only an effort turns it on
        on |= efforts.get("high") or next(iter(efforts.values()))
    return Thinking(on, off, efforts)


def _is_quoted(word: str, source: str) -> bool:
    return re.search(f"""["']{word}["']""", source) is not None


def _switch(render: Render, source: str, name: str) -> tuple[Any, Any] | None:
    """Return the values with which this variable turns thinking on and off, if it changes the prompt."""
    pairs: list[tuple[Any, Any]] = [
        pair for pair in _SWITCH_WORDS if "mode" in name and any(_is_quoted(word, source) for word in pair)
    ]
    pairs.append((-1, 0) if "budget" in name else (False, True) if _NEGATED.match(name) else (True, False))
    for pair in pairs:
        first, second = (render({name: value}) for value in pair)
        if first and second and first != second:
            return pair
    return None


def _words_taken(render: Render, source: str, name: str) -> list[str]:
    """List the efforts that a variable takes.

    A template refuses other words, or falls back to one of its own, or writes whatever it is given.
    """
    other = render({name: _NONSENSE})
    if other and _NONSENSE in other.lower():
        named = [word for word in (*_LADDER, *_OFF_WORDS) if _is_quoted(word, source)]
        return list(dict.fromkeys([*named, "low", "medium", "high"]))
    prompts = {word: render({name: word}) for word in (*_LADDER, *_OFF_WORDS)}
    taken = [word for word, prompt in prompts.items() if prompt and prompt != other]
    if other and taken:
        fallbacks = [word for word in _LADDER if word not in taken and re.search(rf"(?i)\b{word}\b", other)]
        taken += fallbacks[-1:] or [
            word for word in _LADDER if word not in taken and _is_quoted(word, source)
        ]
    return taken
