"""LoRA adapters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path

from .._safe.adapter import AdapterHandle
from .._safe.handle import close_all
from .._safe.model import ModelHandle
from .._util.options import number
from .closing import Closing

_MAX_SCALE = 1000


class Adapter(Closing):
    """A LoRA adapter, from `Model.adapter`: loaded once, never merged, and chosen by each context."""

    def __init__(self, replicas: list[ModelHandle], path: Path) -> None:
        self.path = path
        self._weights = replicas[0].identity
        self._replicas: list[AdapterHandle] = []
        try:
            for model in replicas:
                self._replicas.append(AdapterHandle(model, path))
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<llamapy.Adapter {self.path}>"

    def close(self) -> None:
        """Give up this reference. Contexts that use the adapter keep it."""
        close_all(self._replicas)


Adapters = Mapping[Adapter, float] | Iterable[Adapter] | None


def scales_of(adapters: Adapters, weights: object) -> dict[Adapter, float]:
    """Check that the adapters belong to `weights`. One without a scale has 1."""
    scales = adapters if isinstance(adapters, Mapping) else dict.fromkeys(adapters or (), 1.0)
    for adapter in scales:
        if not isinstance(adapter, Adapter):
            raise TypeError(f"adapters come from Model.adapter(path), and this is a {type(adapter).__name__}")
        if adapter._weights is not weights:
            raise ValueError(f"the adapter {adapter.path} was loaded for another Model")
    return {a: number("an adapter's scale", scale, -_MAX_SCALE, _MAX_SCALE) for a, scale in scales.items()}


def handles_of(scales: Mapping[Adapter, float], replica: int) -> dict[AdapterHandle, float]:
    """Take references to the adapters that closing an `Adapter` cannot take away. Raises `ClosedError`."""
    return {adapter._replicas[replica].share(): scale for adapter, scale in scales.items()}
