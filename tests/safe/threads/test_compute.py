"""On an engine with OpenMP, an idle thread's team slows the busy ones, so none is kept beside another."""

import threading
import weakref

import pytest
from helpers import Steps

import llamapy
from llamapy._safe.threads import compute


@pytest.fixture
def tasks(monkeypatch):
    """Each task that is started. A thread that is left alone idles for good."""
    started, start = [], compute.ComputeTask.__init__

    def recording(task, work):
        started.append(task)
        start(task, work)

    for each in compute._threads.copy():
        each.close()
    compute._threads.clear()  # an earlier test's work may still be ending
    monkeypatch.setattr(compute, "_LINGER", 600)
    monkeypatch.setattr(compute.ComputeTask, "__init__", recording)
    yield started
    for each in compute._threads.copy():
        each.close()


def test_contexts_and_embedders_used_in_turn_share_a_thread(model, tiny_file, tasks):
    embedder = llamapy.Model(tiny_file("bert")).embedder()
    for use in (embedder.embed, *(model.context().score for _ in range(3)), embedder.embed):
        use("abc")
        tasks[-1].join()
    assert len(tasks) == 5
    assert len({task.thread for task in tasks}) == 1


def test_no_thread_idles_beside_a_busy_one(model, context, tasks):
    steps = Steps(model.context()).hold()
    context.generate("b", max_tokens=1)
    tasks[1].thread.join(30)
    steps.release()
    assert [task.thread.is_alive() for task in tasks] == [True, False]


def test_the_idle_thread_keeps_no_context_alive(model, tasks):
    context = model.context()
    context.generate("a", max_tokens=1)
    tasks[0].join()
    loop = weakref.ref(context._loop)
    del context
    assert loop() is None


def test_the_last_thread_ends_too(context, tasks, monkeypatch):
    monkeypatch.setattr(compute, "_LINGER", 0.01)
    context.generate("a", max_tokens=1)
    tasks[0].thread.join(30)
    assert not tasks[0].thread.is_alive()
    assert context.generate("a", max_tokens=1, ignore_eos=True).tokens


def test_the_end_of_a_task_wakes_every_waiter():
    opened = threading.Event()
    task = compute.ComputeTask(opened.wait)
    waiters = [
        threading.Thread(target=task.join, args=[timeout], daemon=True) for timeout in (None, None, 600)
    ]
    for waiter in waiters:
        waiter.start()
    opened.set()
    for waiter in waiters:
        waiter.join(30)
    assert not any(waiter.is_alive() for waiter in waiters)
