import fuzz
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamapy._reply.calls import HERMES
from llamapy._reply.parser import Syntax


@pytest.mark.parametrize("target", fuzz.TARGETS.values(), ids=fuzz.TARGETS)
@settings(max_examples=300)
@given(st.binary() | st.lists(st.integers(0, len(fuzz.WORDS))).map(bytes))
def test_the_fuzzers_properties(target, data):
    target(data)


def test_a_number_too_large_for_a_float_is_not_a_call():
    reply = '<tool_call>{"name": "f", "arguments": {"a": 1e999}}'
    assert fuzz.parse(Syntax(tools=HERMES, tool_names={"f"}), reply.encode(), 1) == (reply, "", [])
