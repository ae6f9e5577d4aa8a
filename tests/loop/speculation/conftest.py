import pytest

from llamapy._loading.step_cost import StepCost
from llamapy._loop.speculation import lengths


@pytest.fixture
def eager(monkeypatch):
    """Drafts are free, so that all are tried, the poor ones too."""
    monkeypatch.setattr(StepCost, "__call__", lambda *_, **__: 10**6)
    monkeypatch.setattr(lengths, "_LEAST_GAIN", 1)
