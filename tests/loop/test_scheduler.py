"""The scheduler, with no engine: its steps are carried out on lists that stand for the cache's cells."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import NAN, Simulation, changing, generate, limits

from llamapy._loop.cache.edits import Copy, Trim
from llamapy._loop.commands import Flush, SetAdapters, Sleep
from llamapy._loop.requests import EvaluateRequest, Logits, Pin, ScoreRequest
from llamapy._loop.scheduling.scheduler import Scheduler
from llamapy._loop.step import BatchResult, BatchStep, EditStep, Entry, Result, Sample

pytestmark = pytest.mark.one_engine


@pytest.fixture(autouse=True)
def short_conversations_are_kept(monkeypatch):
    monkeypatch.setattr("llamapy._loop.cache.manager._WORTH_KEEPING", 8)
    monkeypatch.setattr("llamapy._loop.cache.manager.WORTH_RESTORING", 4)
    for name, value in {"_NEW_CONTEXT": 0, "_READS_ON_CPU": 1, "_HEADROOM": 2}.items():
        monkeypatch.setattr(f"llamapy._loop.cache.layout.{name}", value)


parts = st.lists(st.sampled_from([[0] * 18, [1], [0], [2] * 5]), min_size=1, max_size=4)
prompts = parts.map(lambda chosen: [token for part in chosen for token in part])
requests = ["generate"] * 5 + ["private", "continue", "evaluate", "restore", "score", "nan"]
kinds = st.sampled_from([*requests, "adapt", "sleep", "flush"])
mishaps = st.sampled_from(["", "", "", "cancel", "abort", "refusal", "hook", "no memory", "memory"])
rams = st.sampled_from([0, 400, 10**6])
events = st.tuples(kinds, prompts, st.integers(1, 40), st.integers(0, 3), mishaps)
caches = st.sampled_from([{}, {"can_truncate": False}, {"window": 8}, {"window": 8, "copies_window": True}])


def work_of(kind, tokens, number, n_ctx):
    known, max_tokens = Logits(None, ""), min(number, n_ctx - len(tokens))
    return {
        "generate": generate(tokens, max_tokens),
        "private": generate(tokens, max_tokens, cache_prompt=False),
        "continue": generate(tokens, max_tokens, logits=known, pin=Pin()),
        "evaluate": EvaluateRequest(tokens=tokens, pin=Pin()),
        "restore": EvaluateRequest(tokens=tokens, logits=known, state=Simulation.saved(tokens)),
        "score": ScoreRequest(tokens=tokens, targets=tokens[-number:]),
        "nan": generate([*tokens[:-1], NAN], max_tokens),
        "adapt": SetAdapters({}, str(number % 3 or "")),
        "sleep": Sleep(),
        "flush": Flush(),
    }[kind]


@settings(max_examples=400)
@given(
    st.lists(events, max_size=15),
    st.integers(73, 120),
    st.booleans(),
    st.integers(1, 5),
    caches,
    st.integers(1, 9),
    rams,
    rams,
    st.booleans(),
)
def test_every_request_ends_with_its_own_tokens_and_within_the_cache(
    script, n_ctx, grows, n_seq_max, cache, burst, checkpoint_ram, cache_ram, changes
):
    sizes = {"checkpoint_ram": checkpoint_ram if cache else 0, "n_ctx_limit": n_ctx}
    sizes |= changing(n_seq_max) if changes else {}
    simulation = Simulation(limits(20 if grows else n_ctx, n_seq_max, **cache, **sizes), burst, cache_ram)
    for kind, tokens, number, n_steps, mishap in script:
        simulation.add(work_of(kind, tokens, number, n_ctx))
        for _ in range(n_steps):
            simulation.step()
        if mishap == "cancel" and simulation.wanted:
            simulation.finish(list(simulation.wanted)[len(simulation.wanted) // 2])
        elif mishap.endswith("memory"):
            simulation.has_memory = mishap == "memory"
        elif mishap:
            simulation.step(mishap)
    simulation.drain()
    assert len(simulation.ended) == len(script)
    assert simulation.scheduler.cache.busy_cells == 0


def test_a_step_is_plain_data():
    simulation = Simulation(limits())
    simulation.add(generate([1, 2, 3]))
    simulation.drain()
    scheduler = simulation.scheduler
    scheduler.add(request := generate([1, 2, 4]))
    assert scheduler.schedule() == EditStep([Copy(seq=1, source=0), Trim(seq=1, length=2)])
    assert scheduler.schedule() == BatchStep([Entry(request, 1, 2, [4], 1, True)])
    assert scheduler.take_started() == {request: 2}


def test_a_step_may_yield_several_tokens_for_a_request():
    scheduler, request = Scheduler(limits()), generate([1], 20)
    scheduler.add(request)
    result = Result(cached=[1, 5, 6], samples=[Sample([5]), Sample([6]), Sample([7, 8])])
    scheduler.update(scheduler.schedule(), BatchResult({request: result}))
    assert scheduler.schedule().entries == [Entry(request, 0, 3, [7, 8], 1, True)]


def test_the_cache_manager_drops_a_rejected_draft():
    scheduler, request = Scheduler(limits()), generate([1], 20)
    scheduler.add(request)
    result = Result(cached=[1, 5], samples=[Sample([5]), Sample([6])], n_drafted=3, n_accepted=1)
    scheduler.update(scheduler.schedule(), BatchResult({request: result}))
    assert scheduler.schedule().edits == [Trim(seq=0, length=2)]


def test_bursts_come_only_when_every_request_is_generating():
    simulation = Simulation(limits(), longest_burst=1)
    simulation.add(generate([1], 30))
    assert [simulation.step().max_steps for _ in range(3)] == [1, 29, 28]
    simulation.add(generate([2], 3))
    assert [simulation.step().max_steps for _ in range(4)] == [1, 2, 1, 24]


def test_the_youngest_is_preempted_and_resumes():
    simulation = Simulation(limits(n_ctx=64, n_seq_max=2))
    old, young = (simulation.add(generate([n] * 10, 50)) for n in (1, 2))
    simulation.drain()
    assert simulation.ended == [old, young]
    assert simulation.cached == {old: 0, young: 0}


@pytest.mark.parametrize(("window_start", "n_cached"), [(0, 30), (23, 30), (24, 0)])
def test_a_prefix_needs_its_window(window_start, n_cached):
    scheduler, first = Scheduler(limits(n_ubatch=64, window=8)), generate([1] * 40)
    scheduler.add(first)
    scheduler.update(
        scheduler.schedule(), BatchResult({first: Result([1] * 40)}, window_starts=[window_start])
    )
    scheduler.finish(first)
    scheduler.add(second := generate([1] * 30 + [2]))
    scheduler.schedule()
    assert scheduler.take_started() == {second: n_cached}


def calls_made(work):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_a_shared_prefix_is_compared_once_however_many_places_there_are(monkeypatch):
    from llamapy._loop.cache import prefix_tree
    from llamapy._loop.scheduling import admission

    compared, compare = [], admission.common_prefix
    for module in (prefix_tree, admission):
        monkeypatch.setattr(module, "common_prefix", lambda a, b: compared.append(len(a)) or compare(a, b))

    def tokens_compared(places):
        compared.clear()
        simulation = Simulation(limits(4096, places, n_batch=512, n_ubatch=512))
        simulation.engine.used = lambda: 4096 - simulation.scheduler.cache.free_cells
        for number in range(128):
            simulation.add(generate([7] * 2000 + [number + 10, 0]))
        simulation.drain()
        assert simulation.n_evaluated == 2000 + 2 * 128
        return sum(compared)

    for places in (8, 128):  # each request finds its leader, and then its prefix
        assert 127 * 2000 <= tokens_compared(places) < 2.1 * 128 * 2000


def test_cancelling_takes_no_longer_in_a_longer_queue():
    def cost(count):
        scheduler, requests = Scheduler(limits()), [generate([1]) for _ in range(count)]
        for request in requests:
            scheduler.add(request)
        return calls_made(
            lambda: [(scheduler.finish(each), scheduler.schedule()) for each in reversed(requests)]
        )

    assert cost(2000) < 11 * cost(200)


def test_a_few_short_requests_overtake_a_long_one_that_waits_for_room():
    simulation = Simulation(limits(n_ctx=200), longest_burst=1)
    running = simulation.add(generate([1] * 90, 100))
    simulation.step()
    long = simulation.add(generate([2] * 150))
    short = [simulation.add(generate([3 + n])) for n in range(20)]
    simulation.drain()
    assert simulation.ended[:17] == [*short[:16], running]
    assert list(simulation.cached) == [running, *short[:16], long, *short[16:]]


def parts_of(simulation, **requests):
    """Take a step, and return its tokens by their requests' names."""
    names = {request: name for name, request in requests.items()}
    return {names[entry.request]: len(entry.tokens) for entry in simulation.step().entries}


LARGE = {"n_ctx": 16384, "n_batch": 512, "n_ubatch": 512}


def test_prompts_are_finished_in_order_while_replies_keep_their_pace():
    simulation = Simulation(limits(n_prompt_step=128, **LARGE), longest_burst=1)
    users = {name: simulation.add(generate([ord(name)] * 200, 50)) for name in "abc"}
    steps = [parts_of(simulation, **users) for _ in range(6)]
    assert steps[:3] == [{"a": 128}, {"a": 72, "b": 56}, {"a": 1, "b": 64}]
    assert steps[3:] == [{"a": 1, "b": 64}, {"a": 1, "b": 16, "c": 48}, {"a": 1, "b": 1, "c": 64}]


@pytest.mark.parametrize(("on_gpu", "expected"), [(False, {"short": 10}), (True, {"short": 10, "long": 502})])
def test_a_short_prompt_goes_before_a_long_one(on_gpu, expected):
    simulation = Simulation(limits(on_gpu=on_gpu, **LARGE))
    long = simulation.add(generate([1] * 3000))
    assert parts_of(simulation, long=long) == {"long": 512}
    short = simulation.add(generate([2] * 10))
    assert parts_of(simulation, long=long, short=short) == expected and simulation.ended == [short]


def test_short_prompts_without_end_leave_a_long_one_every_other_step():
    simulation = Simulation(limits(n_prompt_step=128, **LARGE))
    long = simulation.add(generate([1] * 1280))
    for number in range(100):
        simulation.add(generate([2 + number] * 100))
    for _ in range(2 * 10):
        simulation.step()
    assert long in simulation.ended and len(simulation.ended) > 8


def test_a_gpu_that_gathers_cells_gets_prompts_apart_from_deep_replies():
    simulation = Simulation(limits(on_gpu=True, gathers_on_gpu=True, **LARGE))
    deep = simulation.add(generate([1] * 2560, 50))
    new = simulation.add(generate([2] * 2000))
    steps = [parts_of(simulation, deep=deep, new=new) for _ in range(9)]
    assert steps[5:] == [{"new": 512}, {"deep": 1}] * 2
    assert len(simulation.wanted[deep]) == 2560 + 3  # no burst has held the prompt up
