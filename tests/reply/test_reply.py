"""The reply parser, without an engine. How the bytes are cut into tokens must never matter."""

from itertools import pairwise

import pytest
from fuzz import FORMATS, TOOLS
from hypothesis import given, settings
from hypothesis import strategies as st

from llamapy import ToolCall
from llamapy._grammar.form import write_calls
from llamapy._reply.parser import ReplyParser, Syntax

pytestmark = pytest.mark.one_engine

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
        taken.append(parser.take()[:2])
    calls = parser.finish()
    texts, thoughts = zip(*taken, parser.take()[:2], strict=True)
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
    st.lists(st.sampled_from(FRAGMENTS), max_size=12),
    st.sampled_from([*FORMATS.values()]),
    st.sampled_from(["header", "thought"]),
    cuts,
)
def test_streamed_equals_whole(fragments, form, start, at):
    syntax, text = Syntax((), form, start, TOOLS), "".join(fragments)
    whole = parse(syntax, text)
    assert parse(syntax, text, at) == parse(syntax, text, range(len(text.encode()))) == whole
    if not whole[2] and start == "header" and "think>" not in text:
        assert whole[0] == text


@given(
    st.sampled_from(["hermes", "llama", "list", "named", "python", "gemma"]),
    st.lists(st.dictionaries(st.text("abé_", min_size=1), values), min_size=1, max_size=3),
    cuts,
)
def test_any_arguments_survive(name, calls, at):
    form = FORMATS[name]
    reply = "<think>\nhm\n</think>\n\n" + write_calls(form.calls[0], [("f", each) for each in calls])
    expected = "", "hm", [ToolCall("f", each) for each in calls]
    assert parse(Syntax((), form, "header", TOOLS), reply, at) == expected


F, G = ToolCall("f", {"a": 1}), ToolCall("g", {})
UNKNOWN = '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'


def text_call(text):
    return ToolCall("f", {"a": text})


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        ("hermes", 'Wait.\n<tool_call>{"name":"f","arguments":{"a": 1,}}</tool_call>', "Wait.", [F]),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', "", [F]),
        (
            "hermes",
            '<tool_call>{"name": "g", "arguments": null}</tool_call><tool_call>{"na',
            '<tool_call>{"na',
            [G],
        ),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": "b\nc"}}</tool_call>',
            "",
            [text_call("b\nc")],
        ),
        ("hermes", UNKNOWN + '<tool_call>{"name": "g", "arguments": {}}</tool_call>', UNKNOWN, [G]),
        ("llama", '{"name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}}', "", [F, G]),
        (
            "list",
            '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {}}]',
            "",
            [F, G],
        ),
        ("python", "<|tool_call_start|>[f(a='\\x41\\ud83e\\udd99\\d')]", "", [text_call("A🦙\\d")]),
        ("tags", "<tool_call>f<k>a</k>1</v></f><tool_call>f<k>a</k>1 2</v></f>", "", [F, text_call("1 2")]),
    ],
    ids=range(9),
)
def test_calls_as_models_write_them(form, reply, text, calls):
    assert parse(Syntax((), FORMATS[form], "answer", TOOLS), reply) == (text, "", calls)


@pytest.mark.parametrize(
    ("form", "reply"),
    [
        ("hermes", UNKNOWN),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": 1e999}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": 3}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 100_000),
        ("hermes", "a </turn> b"),
        ("llama", ' {"name": "Bob"} '),
        ("list", "[TOOL_CALLS][]"),
        ("tags", "<tool_call>f<k>a</k>never closed"),
    ],
    ids=range(10),
)
def test_what_is_not_a_call_stays_text(form, reply):
    assert parse(Syntax((), FORMATS[form], "header", TOOLS), reply) == (reply, "", [])


@pytest.mark.parametrize(
    ("start", "reply", "text", "reasoning"),
    [
        ("header", "\n<think> a </think>\n\nb <think>c", "b <think>c", "a"),
        ("header", "<thin", "<thin", ""),
        ("header", "<think>cut short </thi", "", "cut short </thi"),
        ("header", "</think>\nb", "b", ""),
        ("thought", "a\n</think>b", "b", "a"),
    ],
)
def test_reasoning(start, reply, text, reasoning):
    assert parse(Syntax((), FORMATS["hermes"], start), reply) == (text, reasoning, [])
