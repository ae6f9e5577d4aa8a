import random

import fuzz
import pytest

from llamapy._reply.parser import Syntax

pytestmark = pytest.mark.one_engine


@pytest.mark.parametrize("target", fuzz.TARGETS.values(), ids=fuzz.TARGETS)
def test_the_fuzzers_properties_hold_and_are_reached(target):
    source = random.Random(0)
    reached = [target(source.randbytes(source.randrange(3, 18))) for _ in range(3000)]
    assert 0.2 < sum(reached) / len(reached) < 0.9


def test_a_broken_call_keeps_the_end_of_its_section():
    reply = '[TOOL_CALLS][{"name": "f", "arguments": {"b": 1.5]'
    syntax = Syntax([], fuzz.FORMATS["list"], "text", fuzz.TOOLS)
    assert fuzz.parse(syntax, reply.encode(), 3) == (reply, "", [])
