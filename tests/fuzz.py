"""Properties of our parsers over any bytes, for atheris (scripts/fuzz) and Hypothesis (test_fuzz.py)."""

import hashlib
import json
import struct
from itertools import pairwise

import llamapy
from llamapy import _state_file as state_file
from llamapy._reply.calls import HERMES, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED, as_message
from llamapy._reply.parser import ReplyParser, Syntax

FORMATS = [HERMES, LLAMA3, MISTRAL_LIST, MISTRAL_NAMED]
# A fuzzer would take long to spell these, so each byte stands for one.
WORDS = [
    b"<think>",
    b"</think>",
    b'{"name": "f", "arguments": ',
    b'{"name": "f", "parameters": {"a": ',
    b"{}}",
]
WORDS += [b'{"a": ', b'"\\ud800"', b"1e999", b"NaN", b"[" * 70, b'"{}"', b"f[ARGS]", b"}}"]
WORDS += [bytes([byte]) for byte in '{}[]",; \n1<é'.encode()]
WORDS += sorted({marker.encode() for form in FORMATS for marker in form.markers})


def parse(syntax, data, step):
    parser, taken = ReplyParser(syntax), []
    for start, end in pairwise(range(0, len(data) + step, step)):
        parser.feed(data[start:end])
        taken.append(parser.take())
    calls = parser.finish()
    text, reasoning = map("".join, zip(*taken, parser.take(), strict=True))
    return text, reasoning, calls


def saved(data):
    """A file is refused, or its parts add up. The checksum is made right, to reach what lies behind it."""
    counts = struct.pack("<IIQ", *data[:3].ljust(3, b"\0"))
    start = state_file.MAGIC + struct.pack("<I", state_file.VERSION)
    for body in (data, start + data, start + bytes(64) + counts + data[3:]):
        try:
            found = state_file.parse(body + hashlib.sha256(body).digest())
        except llamapy.StateError:
            continue
        assert 92 + 4 * (len(found.tokens) + len(found.logits)) + len(found.state) == len(body)


def tools(data):
    """Pieces give what the whole gives, no text is lost, and every call can go back into a conversation."""
    choice, step = data[:2].ljust(2, b"\0")
    reply = b"".join(WORDS[byte % len(WORDS)] for byte in data[2:12])
    syntax = Syntax((), bool(choice & 4), bool(choice & 8), FORMATS[choice & 3], {"f"})
    text, _, calls = whole = parse(syntax, reply, len(reply) + 1)
    assert parse(syntax, reply, 1 + step % 8) == whole
    if not calls and not choice & 12:
        assert text == reply.decode(errors="replace")
    for call in calls:
        written = as_message(call)["function"]["arguments"].encode()
        assert json.loads(written, parse_constant=str) == call.arguments


def stops(data):
    """The text ends before the first stop string to be complete."""
    *given, reply = data[1:].split(b"\0", 4)
    strings, text = (
        [each.decode(errors="replace")[:99] for each in given if each],
        reply.decode(errors="replace"),
    )
    ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in strings if stop in text]
    assert parse(Syntax(strings), reply, 1 + sum(data[:1]) % 8)[0] == (text[: min(ends)[1]] if ends else text)


TARGETS = {"saved": saved, "tools": tools, "stops": stops}
