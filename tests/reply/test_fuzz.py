import random

import fuzz
import pytest

pytestmark = pytest.mark.one_engine


@pytest.mark.parametrize("target", fuzz.TARGETS.values(), ids=fuzz.TARGETS)
def test_the_fuzzers_properties_hold_and_are_reached(target):
    source = random.Random(0)
    reached = [target(source.randbytes(source.randrange(3, 18))) for _ in range(3000)]
    assert 0.2 < sum(reached) / len(reached) < 0.9
