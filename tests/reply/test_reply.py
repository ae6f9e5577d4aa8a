"""The reply parser, without an engine. How the bytes are cut into tokens must never matter."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamapy import ToolCall
from llamapy._reply.calls import HERMES, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED
from llamapy._reply.parser import ReplyParser, Syntax

FORMATS = [HERMES, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED]
NAMES = {"f", "g"}
FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
FRAGMENTS += [
    '{"name": "f", "arguments": {"a": 1}}',
    "{}",
    "{",
    "[",
    "]",
    "f",
    " ",
    "\n",
    "<",
    ";",
    "é",
    "🦙",
]

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text() | st.sampled_from(FRAGMENTS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
cuts = st.lists(st.integers(0, 150), max_size=20)


def parse(syntax, data, at=()):
    data = data.encode() if isinstance(data, str) else data
    parser, taken = ReplyParser(syntax), []
    for start, end in pairwise([0, *sorted(at), 10**9]):
        parser.feed(data[start:end])
        taken.append(parser.take())
    calls = parser.finish()
    texts, thoughts = zip(*taken, parser.take(), strict=True)
    return "".join(texts), "".join(thoughts), calls


@given(st.binary(), cuts)
def test_plain_bytes_decode_as_a_whole_would(data, at):
    assert parse(Syntax(), data, at) == (data.decode(errors="replace"), "", [])


@settings(max_examples=500)
@given(st.text("abé"), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3), cuts)
def test_text_ends_before_the_first_stop_to_be_complete(text, stops, at):
    ends = (text[:end] for end in range(len(text) + 1))
    first = next((start for start in ends if start.endswith(tuple(stops))), None)
    expected = text if first is None else min((first.removesuffix(stop) for stop in stops), key=len)
    assert parse(Syntax(stops), text, at)[0] == expected


@settings(max_examples=1000)
@given(
    st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sampled_from([None, *FORMATS]), st.booleans(), cuts
)
def test_streamed_equals_whole(fragments, form, thinking, at):
    syntax, text = Syntax((), True, thinking, form, NAMES), "".join(fragments)
    whole = parse(syntax, text)
    assert parse(syntax, text, at) == parse(syntax, text, range(len(text.encode()))) == whole
    if not whole[2] and not thinking and "<think>" not in text:
        assert whole[0] == text


@given(
    st.sampled_from(FORMATS),
    st.lists(st.dictionaries(st.text(max_size=3), values), min_size=1, max_size=3),
    cuts,
)
def test_any_arguments_survive(form, calls, at):
    written = (form.shape.replace("NAME", "f").replace("ARGUMENTS", json.dumps(each)) for each in calls)
    reply = "<think>\nhm\n</think>\n\n" + "\n".join(written)
    assert parse(Syntax((), True, False, form, NAMES), reply, at) == (
        "",
        "hm",
        [ToolCall("f", each) for each in calls],
    )


F, G = ToolCall("f", {"a": 1}), ToolCall("g", {})


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        (HERMES, 'Wait.\n<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>', "Wait.", [F]),
        (HERMES, '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}', "", [F]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call><tool_call>{"na', '<tool_call>{"na', [G]),
        (LLAMA3, '<|python_tag|>{"name": "f", "parameters": {"a": 1}}; {"name": "g"}', "", [F, G]),
        (MISTRAL_LIST, '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}, {"name": "g"}]', "", [F, G]),
        (MISTRAL_NAMED, '[TOOL_CALLS]f[CALL_ID]a1[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}', "", [F, G]),
    ],
)
def test_calls_as_models_write_them(form, reply, text, calls):
    assert parse(Syntax(tools=form, tool_names=NAMES), reply) == (text, "", calls)


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": ["f"], "arguments": 3}</tool_call>'),
        (HERMES, "<tool_call>" + "[" * 100_000),
        (LLAMA3, ' {"answer": 42} '),
        (MISTRAL_LIST, "[TOOL_CALLS][]"),
    ],
    ids=range(7),
)
def test_what_is_not_a_call_stays_text(form, reply):
    assert parse(Syntax(tools=form, tool_names=NAMES), reply) == (reply, "", [])


@pytest.mark.parametrize(
    ("thinking", "reply", "text", "reasoning"),
    [
        (False, "\n<think> a </think>\n\nb <think>c", "b <think>c", "a"),
        (False, "<thin", "<thin", ""),
        (False, "<think>cut short </thi", "", "cut short </thi"),
        (True, "a\n</think>b", "b", "a"),
    ],
)
def test_reasoning(thinking, reply, text, reasoning):
    assert parse(Syntax(may_think=True, thinking=thinking), reply) == (text, reasoning, [])
