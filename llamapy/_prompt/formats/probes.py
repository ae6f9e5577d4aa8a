"""The conversations from which a template's ways are learned, and the means to compare their renderings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Protocol

from ..._grammar.symbols import TAG

# Words that no template holds, and that survive a change of case or any escaping.
USER, TEXT, WHY, RESULT, DESCRIPTION = "zqxuser", "zqxtext", "zqxwhy", "zqxresult", "zqxdescription"
TOOL, KEY, OTHER_KEY, STRING, NUMBER = "zqxtool", "zqxkey", "zqxlock", "zqxstring", 7391
CALL_ID = re.compile("zqxcall[a-z]{2}")

ASKING = {"role": "user", "content": USER}
_PARAMETERS = {
    "type": "object",
    "properties": {KEY: {"type": "integer", "description": "x"}},
    "required": [KEY],
}
TOOLS = [
    {"type": "function", "function": {"name": TOOL, "description": DESCRIPTION, "parameters": _PARAMETERS}}
]

_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


class Render(Protocol):
    def __call__(self, reply: dict[str, Any] | None, /, **variables: Any) -> str:
        """Return what follows the user's words, in symbols: this reply, or else the start of one.

        "" if it fails.
        """


def calling(*arguments: Mapping[str, Any], content: str = "") -> dict[str, Any]:
    """Make a reply with a call for each set of arguments."""
    calls = [
        {
            "id": f"zqxcall{letter * 2}",
            "type": "function",
            "function": {"name": TOOL, "arguments": dict(each)},
        }
        for letter, each in zip("abc", arguments, strict=False)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def shared_start(*texts: str) -> str:
    """Return the start that texts have in common, which never ends inside a word or a tag."""
    return _shared([_ATOM.findall(text) for text in texts], 1)


def shared_end(*texts: str) -> str:
    return _shared([_ATOM.findall(text) for text in texts], -1)


def _shared(atoms: list[list[str]], direction: int) -> str:
    shared = []
    for column in zip(*(each[::direction] for each in atoms), strict=False):
        if len(set(column)) > 1:
            break
        shared.append(column[0])
    return "".join(shared[::direction])
