"""Cards of unequal speed. A worker that is stopped nine tenths of the time stands for a slow one."""

import signal
import threading
import time
from types import SimpleNamespace

import pytest
from helpers import cli, script

from llamapy._safe import device_speed

pytestmark = pytest.mark.one_engine

PLACE = """
    fast, slow = (llamapy.connect(address)[0].name for address in sys.argv[2:])
    def used(**options):
        layers = llamapy.Model(path, **options).placement.layers
        return [fast in layers, slow in layers, "CPU" in layers]
"""


@pytest.fixture
def slow(start_worker):
    worker, ended = start_worker(), threading.Event()

    def hold_back():
        while not ended.wait(0.002):
            worker.process.send_signal(signal.SIGSTOP)
            time.sleep(0.018)
            worker.process.send_signal(signal.SIGCONT)

    thread = threading.Thread(target=hold_back)
    thread.start()
    yield worker
    ended.set()
    thread.join()


def test_a_slow_card_is_left_out_unless_an_option_says_otherwise(start_worker, slow, path):
    source = """
    from llamapy._safe import device_speed
    timed, real = [], device_speed.time_product
    device_speed.time_product = lambda gpu: timed.append(gpu.name) or real(gpu)
    for explicit in ({"devices": [fast, slow]}, {"tensor_split": [1, 1]}, {"split_mode": "layer"}):
        assert used(**{"devices": "auto"} | explicit) == [True, True, False], explicit
    assert not timed
    assert used(devices="auto") == used(devices="auto", n_gpu_layers="all") == [True, False, False]
    assert slow not in llamapy.estimate(path, devices="auto")
    assert timed == [fast, slow] * 2
    """
    fast = start_worker()
    script(PLACE + source, path, fast.address, slow.address)
    shown = cli("info", path, "--rpc", f"{slow.address},{fast.address}").stdout
    assert "RPC1    0-2" in shown and "RPC0" not in shown


@pytest.mark.parametrize("needs", [{"layers": 12, "width": 256}, {"n_ctx": 2**16}], ids=["weights", "growth"])
def test_a_slow_card_is_used_when_its_memory_is_needed(start_worker, with_memory, slow, tiny_file, needs):
    fast = start_worker(env=with_memory(24))
    script(
        PLACE + '    assert used(devices="auto")[1:] == [True, False]',
        tiny_file(**needs),
        fast.address,
        slow.address,
    )


def test_cards_of_one_make_are_not_timed(monkeypatch):
    seconds = {"a": 1, "b": 2, "c": 9, "d": 3}
    monkeypatch.setattr(device_speed, "_seconds", {})
    monkeypatch.setattr(device_speed, "time_product", lambda gpu: seconds[gpu.name])
    assert device_speed.much_slower([SimpleNamespace(name=name, description="x") for name in "ac"]) == []
    found = device_speed.much_slower([SimpleNamespace(name=name, description=name) for name in seconds])
    assert [gpu.name for gpu in found] == ["c", "d"]
