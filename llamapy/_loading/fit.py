"""Fits a model that is too large for its GPUs.

Every token reads all of a layer's dense weights, but only a few of its experts. So the dense weights go on
the GPUs first, and experts fill the room that is left. Each candidate is checked by having the engine lay it
out.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from .._safe.gguf_file import GgufFile
from .._safe.model import CPU, Layout
from .devices import find

Spare = Callable[[Layout], Mapping[str, float]]  # the bytes that a layout leaves on each GPU, or lacks there


class Fitter:
    """Finds how much of a model the GPUs hold.

    `layout` has everything on the GPUs, and `n_layers` counts the output layer.

    With `keeps_shares`, the GPUs' shares of the layers are the user's, or the split is not by layer.
    """

    def __init__(
        self, file: GgufFile, layout: Layout, n_layers: int, keeps_shares: bool, spare: Spare
    ) -> None:
        self._file, self._layout, self._n_layers = file, replace(layout, n_gpu_layers=n_layers), n_layers
        self._keeps_shares, self._spare = keeps_shares, spare
        unplaced = {
            layer: [n for n in names if n not in layout.overrides] for layer, names in file.experts.items()
        }
        self._experts = {layer: names for layer, names in unplaced.items() if names}
        on_cpu = dict.fromkeys(itertools.chain(*self._experts.values()), find(CPU))
        self._dense = replace(self._layout, overrides={**on_cpu, **layout.overrides})

    def fit(self) -> Layout:
        """Return the best layout. It has no layer on a GPU if none fits."""
        return self._add_experts(self._dense_layout())

    def _dense_layout(self) -> Layout:
        """Put as many layers as fit on the GPUs, with all their experts on the CPU."""
        if self._experts and self._fits(
            self._dense
        ):  # which leaves each GPU room for its own layers' experts
            return self._dense
        if self._keeps_shares:
            count = _most(self._n_layers, lambda count: self._fits(replace(self._dense, n_gpu_layers=count)))
            return replace(self._dense, n_gpu_layers=count)
        counts = [0] * len(self._dense.gpus)
        for index in reversed(range(len(counts))):  # the engine offloads the last layers first
            if self._dense.shares[index]:
                counts[index] = self._most_on(index, counts)
        while any(counts) and (short := self._short_of_room(self._with_counts(counts))):
            self._drop_layer(counts, short)
        return self._with_counts(counts)

    def _most_on(self, index: int, counts: list[int]) -> int:
        def fits(count: int) -> bool:
            layout = self._with_counts([*counts[:index], count, *counts[index + 1 :]])
            return self._spare(layout)[layout.gpus[index].name] >= 0

        return _most(self._n_layers - sum(counts), fits)

    def _drop_layer(self, counts: list[int], short: list[str]) -> None:
        """Take a layer off the GPUs. A GPU's working buffers can grow when an earlier GPU gets its layers."""
        with_layers = [index for index, count in enumerate(counts) if count]
        counts[next((n for n in with_layers if self._dense.gpus[n].name in short), with_layers[0])] -= 1

    def _with_counts(self, counts: Sequence[int]) -> Layout:
        shares = tuple(map(float, counts)) if any(counts) else self._dense.shares
        return replace(self._dense, n_gpu_layers=sum(counts), shares=shares)

    def _short_of_room(self, layout: Layout) -> list[str]:
        return [name for name, spare in self._spare(layout).items() if spare < 0]

    def _fits(self, layout: Layout) -> bool:
        return not self._short_of_room(layout)

    def _add_experts(self, dense: Layout) -> Layout:
        first = self._n_layers - dense.n_gpu_layers
        layers = [layer for layer in reversed(self._experts) if layer >= first]
        if not layers:
            return dense
        if dense.split_mode != "layer":  # each layer is on every GPU
            count = _most(
                len(layers),
                lambda count: self._fits(self._with_experts(dense, dict.fromkeys(layers[:count]))),
            )
            return self._with_experts(dense, dict.fromkeys(layers[:count]))
        spare, homes = dict(self._spare(dense)), _homes(dense, self._n_layers)
        chosen: dict[int, str] = {}
        # Experts go to their own layer's GPU if they can, and then to any other that has room.
        for is_home in (True, False):
            for layer, gpu in itertools.product(layers, spare):
                size = sum(self._file.tensors[name].size for name in self._experts[layer])
                if layer not in chosen and (gpu == homes[layer]) == is_home and size <= spare[gpu]:
                    chosen[layer], spare[gpu] = gpu, spare[gpu] - size
        while True:
            layout = self._with_experts(
                dense, {n: None if gpu == homes[n] else gpu for n, gpu in chosen.items()}
            )
            if not (chosen and (short := self._short_of_room(layout))):
                return layout
            del chosen[next((n for n in reversed(chosen) if chosen[n] in short), next(reversed(chosen)))]

    def _with_experts(self, dense: Layout, moves: Mapping[int, str | None]) -> Layout:
        """Take these layers' experts off the CPU, to the GPU that is named or else to their layer's."""
        overrides = dict(dense.overrides)
        gpus = {gpu.name: gpu for gpu in dense.gpus}
        for layer, gpu in moves.items():
            for name in self._experts[layer]:
                if gpu:
                    overrides[name] = gpus[gpu]
                else:
                    del overrides[name]
        return replace(dense, overrides=overrides)


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """Return the largest count up to `limit` that fits, or 0."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


def _homes(layout: Layout, n_layers: int) -> dict[int, str]:
    """Return the GPU of each offloaded layer, as the engine divides them by their shares."""
    ends = [total / sum(layout.shares) for total in itertools.accumulate(layout.shares)]
    first = n_layers - layout.n_gpu_layers
    return {
        layer: layout.gpus[bisect.bisect_right(ends, (layer - first) / layout.n_gpu_layers)].name
        for layer in range(first, n_layers)
    }
