"""The one plan of memory: from a file and all the options to a placement, and the bytes on each device."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from .._safe.context import Memory, with_more
from .._safe.context_params import INITIAL_N_CTX, CacheOptions
from .._safe.gguf_file import GgufFile
from .._safe.model import CPU, Layout, LoadOptions
from .._safe.projector import ProjectorOptions, device_for, measure_projector
from .._util import host
from .._util.errors import DeviceError
from .._util.files import user_path
from .._util.wording import worded
from . import measuring
from .devices import refusal
from .drafts import AskedDraft
from .fit import Fitter
from .placement import PlacementOptions, asked_layout, names_gpus


class WeightOptions(PlacementOptions, LoadOptions, ProjectorOptions, total=False):
    """The options that decide where the weights go."""


@dataclass(frozen=True)
class PlannedContext:
    """The context to leave room for, and what drafts for it. A draft model's weights are already loaded."""

    options: CacheOptions
    draft: AskedDraft = None


class MemoryPlan:
    """Settles `layout`. Raises `ValueError`, `FileNotFoundError`, `LoadError` and `DeviceError`."""

    def __init__(self, file: GgufFile, options: WeightOptions, context: PlannedContext) -> None:
        self.file, self.projector = file, _projector_file(options)
        self._options, self._context = options, context
        self.layout = self._choose_layout()

    def memory(self, context: PlannedContext) -> dict[str, Memory]:
        """Return the bytes on each device for the weights, the projector and this context."""
        return self._measure(self.layout, context)

    def fit_host_memory(self) -> None:
        """Give up repacking if only that makes the weights too large for main memory. Raises `DeviceError`.

        Mapped weights can be paged out, and so always fit. Those that the CPU repacks for speed cannot.
        """
        options, size = self._options, sum(tensor.size for tensor in self.file.tensors.values())
        if options["vocab_only"] or 2 * size < host.available_memory():
            return
        measured = measuring.measure(self.file, self.layout, options, self._context.options)
        on_cpu = measured.memory.get(CPU, Memory())
        if options["mmap"] is False or options["mlock"]:
            measuring.check_host_memory("the model", on_cpu.weights)
        elif measured.repacked + on_cpu.cache + on_cpu.compute > host.available_memory():
            self.layout = replace(self.layout, repacks=False)

    @functools.cached_property
    def _projector_needs(self) -> tuple[Memory, int]:
        return measure_projector(self.projector, self._options) if self.projector else (Memory(), 0)

    def _measure(self, layout: Layout, context: PlannedContext) -> dict[str, Memory]:
        projector, image_batch = self._projector_needs
        memory = measuring.measure(
            self.file, layout, self._options, context.options, image_batch, context.draft
        ).memory
        if self.projector:
            device = device_for(layout, self._options)
            memory = with_more(memory, device.name if device else CPU, projector)
        return memory

    def _choose_layout(self) -> Layout:
        options = self._options
        if options["vocab_only"]:
            if (
                names_gpus(options)
                or options["n_gpu_layers"] not in ("auto", 0)
                or options["tensor_overrides"]
            ):
                raise refusal(worded("`vocab_only=True` loads no weights to place"))
            return Layout()
        wants_mtp = self._context.draft in ("auto", "mtp") or self.file.is_mtp_only
        layout = replace(asked_layout(self.file, options), loads_mtp=wants_mtp)
        if options["n_gpu_layers"] != "auto" or not layout.n_gpu_layers:
            return layout
        fitted = self._fit(layout)
        if fitted.n_gpu_layers:
            return fitted
        if names_gpus(options):
            raise refusal(
                "not one layer, with room for a context, fits the free memory of the GPUs asked for"
            )
        return replace(asked_layout(self.file, options | {"n_gpu_layers": 0}), loads_mtp=wants_mtp)

    def _fit(self, layout: Layout) -> Layout:
        room = measuring.gpu_room(layout)

        def spare(context: PlannedContext, candidate: Layout) -> dict[str, float]:
            try:
                needed = self._measure(candidate, context)
            except DeviceError:  # a layer's cache is larger than the device can address
                return dict.fromkeys(room, -math.inf)
            return {name: max(0, room[name]) - needed.get(name, Memory()).total for name in room}

        may_drop_mtp = self._context.draft == "auto" and self.file.has_mtp and not self.file.is_mtp_only
        if may_drop_mtp and min(spare(self._context, layout).values()) < 0:  # weights need the room more
            layout = replace(layout, loads_mtp=False)
        may_trade = self._options["fit_growth"] and self.file.experts and not self._context.options["n_ctx"]
        if not may_trade and min(spare(self._context, layout).values()) >= 0:
            return layout
        with measuring.dry_model(self.file, Layout(), self._options) as model:
            # The engine counts the output layer, and those for multi-token prediction, which n_layer may not.
            n_layers, size = len(model.layer_devices), min(self._options["fit_growth"], model.n_ctx_train)
        keeps_shares = self._options["tensor_split"] is not None or layout.split_mode != "layer"
        while True:
            is_grown = may_trade and size > INITIAL_N_CTX
            context = (
                replace(self._context, options={**self._context.options, "n_ctx": size})
                if is_grown
                else self._context
            )
            if may_trade and min(spare(context, layout).values()) >= 0:
                return layout
            fitted = Fitter(
                self.file, layout, n_layers, keeps_shares, functools.partial(spare, context)
            ).fit()
            if fitted.n_gpu_layers == n_layers or not is_grown:
                return fitted
            size //= 2  # room to grow is not worth a dense layer


def _projector_file(options: WeightOptions) -> GgufFile | None:
    given = options["mmproj"]
    if given is True:
        raise ValueError(worded("`mmproj` takes the path of a projector's GGUF file, or False for none"))
    if given is None or given is False:
        if named := [name for name in ("image_max_tokens", "mmproj_threads") if options.get(name)]:
            raise ValueError(worded("`{}` cannot be honoured without a projector; see `mmproj=`", named[0]))
        return None
    if options["vocab_only"]:
        raise ValueError(worded("`vocab_only=True` loads no projector"))
    return GgufFile(user_path(given))
