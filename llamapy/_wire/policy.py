"""What an operator sets for the requests to one model: defaults for their options, and limits."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from .._util.thinking import BUDGETS, steers_thinking
from .._util.wording import worded
from .refusal import Json, Refusal

FOR_CHATS = (
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "template_vars",
    "reasoning_effort",
    "reasoning_budget",
)
_CONSTRAINTS = {"schema", "regex", "grammar"}
_NONE: Mapping[str, Any] = MappingProxyType({})
_LENGTHS = ("max_tokens", "reasoning_budget")


@dataclass(frozen=True)
class Policy:
    """Settles a request's options. `limits` has the least and the most of numeric options, and of `n`."""

    defaults: Json = field(default_factory=dict)
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    def applied(self, asked: Json, fallbacks: Json, is_chat: bool, usual: Mapping[str, Any] = _NONE) -> Json:
        """Add the operator's defaults to a request, and under them the protocol's. Raises `Refusal`.

        A length over its limit is lowered, since agents ask for the most that any model gives, and the reply
        says where it was cut. Any other value that the client gives is refused outside its limits. One that
        it leaves out, such as the model's `usual` temperature, is moved within them.
        """
        unwanted = {*(() if is_chat else FOR_CHATS), *(_CONSTRAINTS if _CONSTRAINTS & asked.keys() else ())}
        defaults = {name: value for name, value in self.defaults.items() if name not in unwanted}
        defaults = _yielding_on_thinking(fallbacks | defaults, asked)
        options = defaults | asked
        if "template_vars" in defaults:
            options["template_vars"] = defaults["template_vars"] | asked.get("template_vars", {})
        for name in self.limits.keys() - unwanted:
            low, high = self.limits[name]
            if name in _LENGTHS:
                if isinstance(length := options.get(name, _implied(name, options)), int | None):
                    options[name] = int(high) if length is None else min(length, int(high))
            elif name in asked:
                self.check(name, asked[name])
            elif (value := options.get(name, usual.get(name))) is not None and not low <= value <= high:
                options[name] = min(max(value, low), high)
        return options

    def check(self, name: str, value: object) -> None:
        if name in self.limits and isinstance(value, int | float):
            low, high = self.limits[name]
            if not low <= value <= high:
                message = worded(
                    "`{}` must be from {:g} to {:g} for this model, not {}", name, low, high, value
                )
                raise Refusal(400, message, "invalid_value")


def _implied(length: str, options: Json) -> int | None:
    """Return the budget of a small effort, which a limit must not raise."""
    effort = options.get("reasoning_effort")
    return BUDGETS[effort] if length == "reasoning_budget" and effort in ("none", "minimal", "low") else None


def _yielding_on_thinking(defaults: Json, asked: Json) -> Json:
    """Drop the defaults that would overrule the client, which has three ways to say how to think."""
    has_effort = "reasoning_effort" in asked
    has_switch = any(map(steers_thinking, asked.get("template_vars", ())))
    if not (has_effort or has_switch or asked.get("reasoning_budget")):
        return defaults
    kept = {name: value for name, value in defaults.items() if (name, value) != ("reasoning_effort", "none")}
    if has_effort or kept.get("reasoning_budget") == 0:
        kept.pop("reasoning_budget", None)
    if variables := kept.get("template_vars"):
        kept["template_vars"] = {name: each for name, each in variables.items() if not steers_thinking(name)}
    return kept
