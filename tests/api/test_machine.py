import ast
import sys

import pytest
from helpers import ROOT, gpus, run

import llamapy


@pytest.mark.parametrize("threads", [0, pytest.param(4, marks=pytest.mark.on_gpus)])
def test_random_use_of_the_whole_api(threads):
    done = run(sys.executable, ROOT / "tests/machine.py", 1500 if gpus() else 3000, threads)
    assert done.stderr == ""
    counts = ast.literal_eval(done.stdout.partition(":")[2].strip())
    expected = {"generate", "generate refused", "fork", "load", "logits", "embed", "close", "sleep", "flush"}
    expected |= {"rewind", "grown"} if threads else {"rewind", "grown", "divided", "compared"}
    expected |= {"replicated"} if gpus() or "RPC" in llamapy.engine().backends else set()
    assert expected - counts.keys() == set()
