"""The one plan of memory: from a file and all the options to a placement, and the bytes on each device."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from .._safe.context import Memory, with_more
from .._safe.context_params import INITIAL_N_CTX, CacheOptions
from .._safe.device_speed import much_slower
from .._safe.gguf_file import GgufFile
from .._safe.model import CPU, Layout, LoadOptions
from .._safe.projector import ProjectorOptions, device_for, measure_projector
from .._util import host
from .._util.errors import DeviceError, DeviceMemoryError
from .._util.files import user_path
from .._util.options import resolve
from .._util.wording import worded
from . import measuring
from .devices import refusal
from .drafts import AskedDraft
from .fit import Fitter
from .placement import PlacementOptions, asked_layout, may_choose_gpus, names_gpus, replica_options
from .placement_report import Placement, placement_of

_ROOM_TO_GROW = 32_768  # tokens, that the faster GPUs must hold before a slow one is left out


class WeightOptions(PlacementOptions, LoadOptions, ProjectorOptions, total=False):
    """The options that decide where the weights go."""


@dataclass(frozen=True)
class PlannedContext:
    """The context to leave room for, and what drafts for it. A draft model's weights are already loaded."""

    options: CacheOptions
    draft: AskedDraft = None

    def of_size(self, n_ctx: int) -> PlannedContext:
        return replace(self, options={**self.options, "n_ctx": n_ctx})


class MemoryPlan:
    """Settles the `layout` of one copy of the weights. The first of several also holds any projector.

    Raises `ValueError`, `FileNotFoundError`, `LoadError` and `DeviceError`.
    """

    def __init__(
        self, file: GgufFile, options: WeightOptions, context: PlannedContext, is_first: bool = True
    ) -> None:
        self.file, self.projector = file, _projector_file(options)
        self._options, self._context, self._is_first = options, context, is_first
        self.layout = self._as_metal_maps_it(self._choose_layout())

    def memory(self, context: PlannedContext) -> dict[str, Memory]:
        """Return the bytes on each device for the weights, the projector and this context."""
        return self._measure(self.layout, context)

    def outlook(self, context: PlannedContext) -> tuple[Placement, int]:
        """Return where the weights would go, and the most tokens of a request that would then fit."""
        (needs, image_batch), device = self._projector_needs, self._projector_device(self.layout)
        # The engine logs no sizes for weights that it does not allocate, but any context can tell them.
        memory = self.memory(PlannedContext(resolve(CacheOptions, {})))
        weights = {name: each.weights for name, each in memory.items() if each.weights}
        taken = Counter(weights) + Counter({device: needs.compute} if device else {})
        with measuring.dry_model(self.file, self.layout, self._options, image_batch) as dry:
            placement = replace(placement_of(dry, None), bytes=weights, projector=device)
            return placement, measuring.longest_request(dry, context.options, taken)

    def fit_host_memory(self) -> None:
        """Give up repacking if only that makes the weights too large for main memory. Raises `DeviceError`.

        Mapped weights can be paged out, and so always fit. Those that the CPU repacks for speed cannot.
        """
        options, size = self._options, sum(tensor.size for tensor in self.file.tensors.values())
        if options["vocab_only"] or 2 * size < host.available_memory():
            return
        measured = measuring.measure(self.file, self.layout, options, self._context.options)
        on_cpu = measured.memory.get(CPU, Memory())
        if options["mmap"] is False or options["mlock"] or not self.layout.may_map:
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
        device = self._projector_device(layout)
        return with_more(memory, device, projector) if device else memory

    def _projector_device(self, layout: Layout) -> str | None:
        if not (self.projector and self._is_first):
            return None
        device = device_for(layout, self._options)
        return device.name if device else CPU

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
        if may_choose_gpus(options):
            layout = self._without_slow_gpus(layout)
        if options["n_gpu_layers"] != "auto" or not layout.n_gpu_layers:
            return layout
        fitted = self._fit(layout)
        if fitted.n_gpu_layers:
            return fitted
        if names_gpus(options):
            reason = "not one layer, with room for a context, fits the free memory of the GPUs asked for"
            raise refusal(reason, DeviceMemoryError)
        return self._on_cpu(layout)

    def _on_cpu(self, layout: Layout) -> Layout:
        return replace(
            asked_layout(self.file, self._options | {"n_gpu_layers": 0}), loads_mtp=layout.loads_mtp
        )

    def _as_metal_maps_it(self, layout: Layout) -> Layout:
        """Read a model that is only partly on Metal, and do not map it.

        Of a mapped file, Metal takes all from its first tensor to its last, so a gap frees nothing.
        """
        options, metal = self._options, [gpu.name for gpu in layout.gpus if gpu.is_metal]
        if not metal or options["mmap"] is False:
            return layout
        room = max(size for name, size in measuring.gpu_room(layout).items() if name in metal)
        with measuring.dry_model(self.file, layout, options) as dry:
            is_partial = bool(layout.overrides) or len(set(dry.layer_devices)) > 1
        size = sum(tensor.size for tensor in self.file.tensors.values())
        if not is_partial or (options["mmap"] and size <= room):
            return layout
        if options["mmap"]:
            reason = "`mmap=True` cannot be honoured: {} would take the whole file, and not only its layers"
            raise refusal(worded(reason, metal[0]), DeviceMemoryError)
        is_free_choice = options["n_gpu_layers"] == "auto" and not names_gpus(options)
        if is_free_choice and size > max(room, host.available_memory()):  # only a mapping can be paged out
            return self._on_cpu(layout)
        return replace(layout, may_map=False)

    def _without_slow_gpus(self, layout: Layout) -> Layout:
        """Leave out much slower GPUs, as long as the others hold the model and a grown context."""
        try:
            slow = much_slower(layout.gpus)
        except DeviceMemoryError:  # the fit will give so full a GPU nothing
            return layout
        stated = self.file.metadata.get(f"{self.file.metadata.get('general.architecture')}.context_length")
        grown = min(self._options["fit_growth"] or _ROOM_TO_GROW, int(stated or INITIAL_N_CTX))
        context = self._context.of_size(self._context.options["n_ctx"] or grown)
        for gpu in slow:
            kept = {
                each: share for each, share in zip(layout.gpus, layout.shares, strict=True) if each is not gpu
            }
            fewer = replace(layout, gpus=tuple(kept), shares=tuple(kept.values()))
            if min(self._spare(measuring.gpu_room(fewer), context, fewer).values()) < 0:
                break
            layout = fewer
        return layout

    def _spare(self, room: dict[str, int], context: PlannedContext, layout: Layout) -> dict[str, float]:
        """Return the bytes that a layout and a context would leave on each GPU, or lack there."""
        try:
            needed = self._measure(layout, context)
        except DeviceError:  # a layer's cache is larger than the device can address
            return dict.fromkeys(room, -math.inf)
        return {name: max(0, room[name]) - needed.get(name, Memory()).total for name in room}

    def _fit(self, layout: Layout) -> Layout:
        spare = functools.partial(self._spare, measuring.gpu_room(layout))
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
            context = self._context.of_size(size) if is_grown else self._context
            if may_trade and min(spare(context, layout).values()) >= 0:
                return layout
            fitted = Fitter(
                self.file, layout, n_layers, keeps_shares, functools.partial(spare, context)
            ).fit()
            if fitted.n_gpu_layers == n_layers or not is_grown:
                return fitted
            size //= 2  # room to grow is not worth a dense layer


def plan_replicas(
    file: GgufFile, options: WeightOptions, context_for: Callable[[int], PlannedContext]
) -> list[MemoryPlan]:
    """Plan each copy of the weights. `context_for` gives the context of the replica with that number."""
    numbered = enumerate(replica_options(options))
    return [MemoryPlan(file, each, context_for(number), is_first=not number) for number, each in numbered]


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
