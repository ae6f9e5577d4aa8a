"""The rules for a Mac's memory. A worker that is told of little memory stands in for Metal."""

from types import SimpleNamespace

import psutil
import pytest
from helpers import GREEDY, tokens, workers

import llamapy
from llamapy._safe.devices import DeviceHandle
from llamapy._util import host, processors

pytestmark = pytest.mark.filterwarnings("ignore:.*do not fit the GPUs")

MIB = 2**20
LITTLE = {"fit_ctx": {"n_ctx": 256, "n_ubatch": 16}}


@pytest.fixture(scope="module")
def worker(rpc, with_memory):
    with workers(with_memory(40)) as devices:
        yield devices


@pytest.fixture
def metal(worker, monkeypatch):
    monkeypatch.setattr(DeviceHandle, "is_metal", property(lambda self: bool(self.endpoint)))
    return worker


@pytest.fixture(scope="module")
def experts(tiny_file):
    return tiny_file(layers=12, width=128, experts=16, n_ctx=65536)


def is_mapped(file):
    return any(each.path == str(file) for each in psutil.Process().memory_maps())


def test_the_working_set_decides_what_fits_and_how_far_it_grows(metal, tiny_file, monkeypatch):
    file = tiny_file(layers=8, width=256, n_ctx=2**14)
    assert 15 * MIB < file.stat().st_size < 25 * MIB
    monkeypatch.setattr(host, "available_memory", lambda: 12 * MIB)
    with llamapy.Model(file, devices=metal, **LITTLE) as model:
        assert set(model.placement.layers) == {metal[0].name} and is_mapped(file)
    with llamapy.Model(tiny_file(n_ctx=2**14), devices=metal) as model, model.context(n_ubatch=16) as context:
        monkeypatch.setattr(host, "available_memory", lambda: 4 * MIB)
        assert context.reachable_length() == 2**14
        assert context.generate(tokens(5000), max_tokens=2, **GREEDY).usage.completion_tokens == 2


def test_a_partial_model_is_read_and_not_mapped(metal, experts):
    with llamapy.Model(experts, devices=metal, **LITTLE) as model:
        assert set(model.placement.experts.values()) == {"CPU", metal[0].name} and not is_mapped(experts)
    with pytest.raises(llamapy.DeviceError, match="would take the whole file"):
        llamapy.Model(experts, devices=metal, mmap=True, **LITTLE)


def test_a_model_larger_than_the_machine_stays_mapped_on_the_cpu(metal, experts, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 50 * MIB)
    monkeypatch.setattr(
        "llamapy._loading.placement.default_gpus", lambda: [llamapy._loading.devices.find(metal[0])]
    )
    with llamapy.Model(experts, **LITTLE) as model:
        assert set(model.placement.layers) == {"CPU"} and is_mapped(experts)


@pytest.mark.parametrize("kind", ["is_metal", "takes_available_memory"])
def test_an_explicit_size_is_checked_on_shared_memory(worker, path, monkeypatch, kind):
    monkeypatch.setattr(DeviceHandle, kind, property(lambda self: bool(self.endpoint)))
    with llamapy.Model(path, devices=worker) as model:
        monkeypatch.setattr(host, "available_memory", lambda: 40 * MIB)
        with pytest.raises(llamapy.DeviceError, match=r"needs [0-9,]+ MiB .* up to n_ctx="):
            model.context(n_ctx=2**17, n_ubatch=16)


def test_memory_that_macos_would_reclaim_is_available(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=200))
    monkeypatch.setattr(processors, "sysctl", {"kern.memorystatus_level": (70).to_bytes(4, "little")}.get)
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="darwin", byteorder="little"))
    assert host._available_in_machine() == 700
