import fuzz
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.mark.parametrize("target", fuzz.TARGETS.values(), ids=fuzz.TARGETS)
@settings(max_examples=1000)
@given(st.binary() | st.lists(st.integers(0, len(fuzz.WORDS))).map(bytes))
def test_the_fuzzers_properties(target, data):
    target(data)
