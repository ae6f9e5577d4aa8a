"""The default number of threads follows what else is running. The readings here are made up."""

from types import SimpleNamespace

import pytest
from helpers import EXACT, GREEDY, tokens

from llamapy import native
from llamapy._safe.threads import cores


@pytest.fixture
def machine(monkeypatch):
    """8 cores. `run(seconds, busy)` lets time pass, with that many CPUs in others' use."""
    state = SimpleNamespace(now=0.0, others=0.0)

    def run(seconds, busy):
        state.now, state.others = state.now + seconds, state.others + seconds * busy

    monkeypatch.setattr(cores, "time", SimpleNamespace(monotonic=lambda: state.now))
    monkeypatch.setattr(cores, "host", SimpleNamespace(cores=lambda: 8, allowed_cpus=lambda: range(8)))
    monkeypatch.setattr(cores, "_read", lambda: cores.Reading(state.now, state.others))
    monkeypatch.setattr(cores, "_neighbours", cores.Neighbours())
    monkeypatch.setattr(cores, "_busy", {})
    return run


def test_threads_give_way_and_come_back(machine):
    with cores.sharing(None) as n_threads:
        seen = [n_threads()]
        for busy in (0.3, 3, 20, 0):
            machine(0.3, busy)
            seen.append(n_threads())
    assert seen == [8, 8, 5, 1, 8]


def test_contexts_share_what_is_free_and_a_given_number_stands(machine):
    with cores.sharing(None) as first, cores.sharing(7) as second:
        first()
        machine(0.3, 2)
        assert (first(), second()) == (3, 7)


@pytest.mark.parametrize(
    ("before", "meanwhile", "expected"), [(6, 0, 8), (0, 6, 8), (6, 6, 4), (6, 1, 7), (2, 6, 6)]
)
def test_after_a_pause_only_lasting_neighbours_count_and_get_half_at_most(
    machine, before, meanwhile, expected
):
    with cores.sharing(None) as n_threads:
        n_threads()
        machine(0.3, before)
        assert n_threads() == 8 - before
    machine(5, meanwhile)
    with cores.sharing(None) as n_threads:
        assert n_threads() == expected
        machine(0.3, 0)
        assert n_threads() == 8


def test_our_own_threads_are_counted(model):
    before = native.llamapy_compute_seconds()
    model.context(n_threads=2).generate(tokens(400), max_tokens=1)
    assert native.llamapy_compute_seconds() > before


def test_a_context_changes_pools_in_the_middle_of_a_reply(model):
    expected = model.context(n_threads=1, **EXACT).generate(tokens(9), max_tokens=40, **GREEDY).tokens
    contexts = [model.context(**EXACT) for _ in range(2)]
    for context in contexts:
        counts, prepare = iter([1, 3, 2, 3] * 10), context._loop._runner.prepare
        context._loop._runner.prepare = lambda step, _, go=prepare, counts=counts: go(step, next(counts, 1))
    one_by_one = {"logits_processor": lambda _, logits: logits, "max_tokens": 40, **GREEDY}
    streams = [context.stream(tokens(9), **one_by_one) for context in contexts]
    assert [[token for chunk in stream for token in chunk.tokens] for stream in streams] == [expected] * 2
