"""An idle thread's OpenMP team slows the busy ones, so none may be kept beside another."""

import threading
import weakref
from types import SimpleNamespace

import pytest
from helpers import Meter, wait_until

import llamapy
from llamapy._safe import compute, process


def threads():
    return {thread for thread in threading.enumerate() if thread.name == "llamapy-compute"}


def settle():
    """Wait until only an idle thread is left, and return it."""
    wait_until(lambda: [runner.idle for runner in compute._runners.copy()] == [True] and len(threads()) == 1)
    return threads().pop()


@pytest.fixture
def lingering(monkeypatch):
    monkeypatch.setattr(compute, "_LINGER", 600)
    yield
    monkeypatch.undo()
    compute.Turn(lambda: None).join()  # the idle thread reads the time again


def test_contexts_and_embedders_used_in_turn_share_a_thread(model, tiny_file, lingering):
    seen = set()
    meter = Meter(lambda: seen.add(threading.current_thread()))
    contexts = [model.context(hooks=meter.hooks) for _ in range(3)]
    embedder = llamapy.Model(tiny_file("bert")).embedder()
    embedder.embed("a")
    thread = settle()
    seen.clear()
    for use in (*(context.score for context in contexts), embedder.embed):
        use("abc")
        assert settle() is thread
    assert seen == {thread}


def test_no_thread_idles_beside_a_busy_one(model, context, lingering):
    meter, opened = Meter(), threading.Event()
    held = model.context(hooks=meter.hooks)
    meter.take()
    meter.then = opened.wait
    stream = held.stream("a", max_tokens=1)
    try:
        wait_until(lambda: meter.batches)
        context.generate("b", max_tokens=1)
        wait_until(lambda: len(threads()) == 1)
    finally:
        opened.set()
    assert list(stream)


def test_the_idle_thread_keeps_no_context_alive(model, lingering):
    context = model.context()
    context.generate("a", max_tokens=1)
    settle()
    driver = weakref.ref(context._home.driver)
    del context
    assert driver() is None


def test_the_last_thread_ends_too(context, monkeypatch):
    monkeypatch.setattr(compute, "_LINGER", 0.01)
    context.generate("a", max_tokens=1)
    wait_until(lambda: not threads())
    assert context.generate("a", max_tokens=1, ignore_eos=True).tokens


def test_the_end_of_a_turn_wakes_every_waiter_without_a_timeout(monkeypatch):
    monkeypatch.setattr(process, "POLL", 600)
    opened = threading.Event()
    turn = compute.Turn(opened.wait)
    waiting, items = [], turn._ended

    def get(timeout):
        waiting.append(timeout)
        return items.get(timeout=timeout)

    turn._ended = SimpleNamespace(get=get, put=items.put)
    waiters = [threading.Thread(target=turn.join, daemon=True) for _ in range(3)]
    for waiter in waiters:
        waiter.start()
    wait_until(lambda: len(waiting) == 3)
    opened.set()
    wait_until(lambda: not any(waiter.is_alive() for waiter in waiters))
