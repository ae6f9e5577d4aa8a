"""The queue in which threads wait for their devices. It needs no engine."""

import signal
import threading

import pytest
from helpers import WINDOWS, wait_until

from llamapy._safe.threads import turns
from llamapy._safe.threads.turns import Turn

A, B, BOTH = Turn(frozenset("a")), Turn(frozenset("b")), Turn(frozenset("ab"))


def queued(turn, work):
    """A thread that has asked for a turn, in which it will call `work`."""

    def take():
        with turn:
            work()

    before, thread = set(turns._queue), threading.Thread(target=take)
    thread.start()
    wait_until(lambda: set(turns._queue) - before or not thread.is_alive())
    return thread


def test_turns_are_in_order_and_a_wide_one_is_not_overtaken():
    order = []
    with A:
        threads = [queued(turn, lambda n=n: order.append(n)) for n, turn in enumerate([BOTH, B, BOTH, A])]
        assert order == []
    with BOTH:
        assert order == [0, 1, 2, 3]
    for thread in threads:
        thread.join()


def test_other_devices_and_the_cpu_do_not_wait():
    done = []
    with A, A:
        for turn in (B, Turn()):
            queued(turn, lambda: done.append(True)).join()
    assert (done, turns._queue) == ([True, True], [])


def test_a_long_turn_lets_others_go(monkeypatch):
    done = []
    with A:
        thread = queued(A, lambda: done.append(True))
        monkeypatch.setattr(turns, "_TIME_SLICE", 600)
        A.let_others_go()
        assert not done
        monkeypatch.setattr(turns, "_TIME_SLICE", -1)
        A.let_others_go()
        assert done
    thread.join()


def test_a_cleanup_never_waits_and_never_runs_beside_a_turn():
    freed, ending = [], threading.Event()
    A.clean_up(lambda: freed.append("idle"))
    thread = queued(A, lambda: (ending.wait(), freed.append("turn ends")))
    A.clean_up(lambda: freed.append("busy"))
    assert freed == ["idle"]
    ending.set()
    A.wait_for_cleanups()
    assert freed == ["idle", "turn ends", "busy"]
    thread.join()


def test_ctrl_c_gives_up_a_place_in_the_queue():
    ending, main = threading.Event(), threading.get_ident()

    def interrupt_the_waiter():
        wait_until(lambda: len(turns._queue) == 2)
        signal.raise_signal(signal.SIGINT) if WINDOWS else signal.pthread_kill(main, signal.SIGINT)
        ending.wait()

    thread = queued(A, interrupt_the_waiter)
    with pytest.raises(KeyboardInterrupt), A:
        pass
    ending.set()
    thread.join()
    assert turns._queue == []
