"""A schema's regular expression, as GBNF."""

from __future__ import annotations

import functools
import json
import re
import sys

from .rules import DOT, DOTALL, quoted

_PART = re.compile(
    r"""(?P<repeat>[*+?]|\{\d+(?:,\d*)?\})\??
    | (?P<group>\((?:\?:|(?!\?)))
    | (?P<same>[|)])
    | (?P<dot>\.)
    | (?P<set>\[\^?\]?(?:\\.|[^\]\\])*\] | \\[dDsSwW])
    | (?P<character>\\u\w{4} | \\x\w{2} | \\[nrtfv] | \\\W | [^\\^$(\[])
    | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_NEEDS_ESCAPE = r'["\\\x00-\x1f]'  # in a JSON string


def pattern_rule(pattern: str, dotall: bool, is_raw: bool) -> str:
    """Translate a pattern that starts with ^ and ends with $. Unless `is_raw`, it is inside a JSON string."""
    if not (pattern.startswith("^") and pattern.endswith("$")):
        raise ValueError(f"the pattern {pattern!r} must start with ^ and end with $")
    parts = []
    for match in _PART.finditer(pattern[1:-1]):
        kind = match.lastgroup
        text = match[kind or 0]
        if kind == "other":
            raise ValueError(f"GBNF cannot say what the pattern {pattern!r} has at {match.start() + 1}")
        if kind == "dot" and is_raw:
            parts.append(DOTALL if dotall else DOT)
        elif kind in ("dot", "set", "character"):
            parts.append(_one_of(f"(?s:{text})" if dotall else text, is_raw))
        elif kind == "repeat":
            parts[-1] += text
        else:
            parts.append(text[0])
    return f"({' '.join(parts)})"


@functools.lru_cache(256)
def _one_of(expression: str, is_raw: bool) -> str:
    """Write the characters that an expression matches, by asking `re` about every one of them."""
    if len(expression) == 1 and expression != ".":
        return quoted(expression if is_raw else json.dumps(expression, ensure_ascii=False)[1:-1])
    everything = "".join(map(chr, range(sys.maxunicode + 1)))
    left_out = r"[\ud800-\udfff]" if is_raw else rf"[\ud800-\udfff]|{_NEEDS_ESCAPE}"
    runs = re.finditer(f"(?:(?!{left_out}){expression})+", everything, re.ASCII)
    ranges = "".join(rf"\U{run.start():08X}-\U{run.end() - 1:08X}" for run in runs)
    escaped = [] if is_raw else re.findall(f"(?={_NEEDS_ESCAPE}){expression}", everything[:128], re.ASCII)
    options = [f"[{ranges}]"] * bool(ranges) + [quoted(json.dumps(each)[1:-1]) for each in escaped]
    return f"({' | '.join(options)})"
