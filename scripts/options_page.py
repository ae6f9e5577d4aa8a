"""Prints docs/options.md from the options' declarations."""

from __future__ import annotations

import math
import os
import typing

import llamapy
from llamapy._util.options import INT32_MAX, Option, declared

_SECTIONS = {
    "`Model` and `Model.from_pretrained`": llamapy.ModelOptions,
    "`model.context`": llamapy.ContextOptions,
    "`generate` and its relatives": llamapy.GenerateOptions,
    "`model.embedder`": llamapy.EmbedderOptions,
}
_START = """\
<!-- Written by scripts/options_page.py from the declarations in the code. -->
# Options

Options are keyword-only. An unknown one is a `TypeError`, and a value out of range is a `ValueError`.
`llamapy.estimate` takes those of a model and of a context.
"""


def _number(value: object, is_bytes: bool) -> str:
    """Write a round number of bytes in its unit, and a very large limit as a power."""
    if not isinstance(value, int | float) or isinstance(value, bool):
        return repr(value)
    named: dict[float, str] = (
        {2**30: "1 GiB", 2**50: "1 PiB"}
        if is_bytes
        else {-(2**63): "-2⁶³", 2**64 - 1: "2⁶⁴ - 1", 1e12: "10¹²"}
    )
    return named.get(value) or f"{value:,}".removesuffix(".0")


def _values(option: Option) -> str:
    words = [f'`"{choice}"`' for choice in option.choices]
    if any(typing.get_origin(kind) is os.PathLike for kind in option.kinds):
        words.append("a path")
    if bool in option.kinds:
        words.append("`True`, `False`")
    if option.is_numeric and option.low > -math.inf:
        low, high = (_number(each, _is_bytes(option)) for each in (option.low, option.high))
        words.append(f"{low} or more" if option.high == INT32_MAX else f"{low} to {high}")
    return ", ".join(words)


def _is_bytes(option: Option) -> bool:
    return "bytes of" in option.help.lower()


def page() -> str:
    lines = [_START]
    for title, options in _SECTIONS.items():
        lines += [f"## {title}\n", "| option | default | values | meaning |", "|---|---|---|---|"]
        for name, option in declared(options).items():
            default = (
                _number(option.default, True)
                if _is_bytes(option) and option.default
                else f"`{option.default!r}`"
            )
            lines.append(f"| `{name}` | {default} | {_values(option)} | {option.help} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
