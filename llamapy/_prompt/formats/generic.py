"""Tools, calls and results as ordinary turns, for a template that has no way of its own to write them.

What is returned is in symbols, so the form's markers are told from the same letters in users' text.
"""

from __future__ import annotations

import json
from typing import Any

from ..._grammar.form import CallForm, write_calls
from ..messages import Messages, calls_of, joined, text_of


def with_tools(messages: Messages, tools: list[dict[str, Any]], example: str) -> Messages:
    """Describe the tools at the end of the first system message."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    description = (
        f"You can call these tools:\n{listed}\n\nTo call one, write:\n{example}\n"
        "Its result will come in the next message."
    )
    if messages[0]["role"] in ("system", "developer"):
        return [messages[0] | {"content": joined(messages[0]["content"], description)}, *messages[1:]]
    return [{"role": "system", "content": description}, *messages]


def with_calls_as_text(messages: Messages, form: CallForm) -> Messages:
    found = []
    for message in messages:
        if calls := [(call["function"]["name"], call["function"]["arguments"]) for call in calls_of(message)]:
            content = "\n".join(filter(None, [text_of(message["content"]), write_calls(form, calls)]))
            message = {key: message[key] for key in message if key != "tool_calls"} | {"content": content}
        found.append(message)
    return found


def with_results_as_text(messages: Messages, opener: str, closer: str) -> Messages:
    """Write tools' results as text. The results in a row become one turn of the user's."""
    runs: list[Messages] = []
    for message in messages:
        if runs and runs[-1][0]["role"] == message["role"] == "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    return [
        {"role": "user", "content": "\n".join(opener + text_of(each["content"]) + closer for each in run)}
        if run[0]["role"] == "tool"
        else run[0]
        for run in runs
    ]
