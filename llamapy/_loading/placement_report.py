"""Reports where the engine has put a model's weights, and warns if some are left on the CPU."""

from __future__ import annotations

import itertools
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._safe.model import CPU, ModelHandle
from .._util.wording import worded

_BAR_WIDTH = 24


@dataclass(frozen=True)
class Placement:
    """Where the weights are: a device for each layer, the output layer last, and the bytes on each.

    Those include the projector's, on the device `projector`. A layer of a tensor split is on "A+B".
    `experts` has the device of each layer's experts, if the model has any.

    With several copies, `replicas` has each one's placement. `bytes` are then those of all, and the other
    fields are the first's.
    """

    layers: tuple[str, ...]
    bytes: dict[str, int]
    projector: str | None = None
    experts: dict[int, str] = field(default_factory=dict)
    replicas: tuple[Placement, ...] = ()

    @property
    def summary(self) -> str:
        """The count of layers on each device, in one line. Semicolons part the replicas."""
        if self.replicas:
            return "; ".join(each.summary for each in self.replicas)
        counts = [f"{count} on {device}" for device, count in Counter(self.layers).items()]
        return ", ".join(
            counts + [f"experts of {self._n_experts_apart} on {CPU}"] * bool(self._n_experts_apart)
        )

    @property
    def _n_experts_apart(self) -> int:
        """The number of layers that are on a GPU, while their experts are on the CPU."""
        return sum(CPU in device and self.layers[layer] != CPU for layer, device in self.experts.items())

    def __str__(self) -> str:
        if self.replicas:
            return "\n\n".join(f"replica {number}\n{each}" for number, each in enumerate(self.replicas))
        rows = [("device", "layers", "count", "MiB", "")]
        total = sum(self.bytes.values()) or 1
        holders = [device.split("+") for device in self.layers]
        for name in dict.fromkeys(itertools.chain(*holders, self.bytes)):
            held = [index for index, devices in enumerate(holders) if name in devices]
            size = self.bytes.get(name, 0)
            bar = ("#" * round(_BAR_WIDTH * size / total)).ljust(_BAR_WIDTH, ".")
            layers = _ranges(held) + (" and projector" if name == self.projector else "")
            if with_experts := [layer for layer, device in self.experts.items() if name in device.split("+")]:
                layers += f" and experts of {_ranges(with_experts)}"
            rows.append((name, layers.removeprefix("- and "), str(len(held)), f"{size / 2**20:,.1f}", bar))
        a, b, c, d = (max(len(row[column]) for row in rows) for column in range(4))
        return "\n".join(f"{r[0]:{a}}  {r[1]:{b}}  {r[2]:>{c}}  {r[3]:>{d}}  {r[4]}".rstrip() for r in rows)


def placement_of(model: ModelHandle, projector: tuple[str, int] | None) -> Placement:
    """Describe one copy of the weights, with the device and the size of any projector."""
    sizes = dict(model.device_bytes)
    if projector:
        sizes[projector[0]] = sizes.get(projector[0], 0) + projector[1]
    return Placement(model.layer_devices, sizes, projector[0] if projector else None, _expert_devices(model))


def joined(replicas: Sequence[Placement]) -> Placement:
    first, sizes = replicas[0], Counter[str]()
    for each in replicas:
        sizes.update(each.bytes)
    several = tuple(replicas) if len(replicas) > 1 else ()
    return Placement(first.layers, dict(sizes), first.projector, first.experts, several)


def warn_of_cpu_layers(placement: Placement, are_experts_fitted: bool) -> None:
    """Warn once of what the fit has left on the CPU, for the replica that has the most there."""

    def left_behind(each: Placement) -> tuple[int, int]:
        return each.layers.count(CPU), each._n_experts_apart if are_experts_fitted else 0

    n_layers, n_experts = max(map(left_behind, placement.replicas or [placement]))
    counts = [f"{n_layers} of {len(placement.layers)} layers"] * bool(n_layers)
    counts += [f"the experts of {n_experts} layers"] * bool(n_experts)
    if counts:
        remedy = worded("fewer `replicas`" if placement.replicas else "a smaller `fit_ctx`")
        message = (
            "{} do not fit the GPUs' free memory, and run on the CPU, which is much slower. A smaller "
            "quantization or {} would leave more room; `n_gpu_layers` places them with no warning."
        )
        warnings.warn(worded(message, " and ".join(counts), remedy), RuntimeWarning, stacklevel=3)


def _expert_devices(model: ModelHandle) -> dict[int, str]:
    """Name the device of each layer's experts.

    If an override has parted them, the names are joined by "+".
    """
    overrides, found = model.layout.overrides, {}
    for layer, names in model.file.experts.items() if model.layer_devices else ():
        devices = (
            overrides[name].name if name in overrides else model.layer_devices[layer] for name in names
        )
        found[layer] = "+".join(dict.fromkeys(devices))
    return found


def _ranges(indices: list[int]) -> str:
    runs = ([i for _, i in run] for _, run in itertools.groupby(enumerate(indices), lambda p: p[1] - p[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "-"
