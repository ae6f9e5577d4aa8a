"""Measures what a model and a context need, by letting the engine lay them out without allocating."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

from .._safe import context_params, process
from .._safe.context import ContextHandle, Memory, held_on, with_more
from .._safe.context_params import (
    CELLS,
    CacheOptions,
    ComputeOptions,
    DraftRole,
    Params,
    for_draft,
    for_generation,
    for_mtp,
)
from .._safe.devices import Device
from .._safe.gguf_file import GgufFile
from .._safe.model import CPU, Layout, LoadOptions, ModelHandle
from .._safe.threads import turns
from .._util import host
from .._util.errors import DeviceError, DeviceMemoryError, Error, LoadError
from .._util.options import resolve
from .._util.wording import worded
from .devices import describe
from .drafts import AskedDraft, DraftPlan, plan_draft

_MARGIN = 2**30  # of a GPU's memory, left for its driver and for pools that grow. At most a quarter of it.
_MIB = 2**20

_allocating = threading.RLock()


@contextmanager
def allocating() -> Iterator[None]:
    """Hold this from looking at the free memory until taking it, so that no two contexts count the same."""
    process.claim_compute()
    turns.refuse_in_hook()
    with _allocating:
        yield


def dry_model(
    file: GgufFile, layout: Layout, options: LoadOptions, image_batch: int = 0
) -> closing[ModelHandle]:
    model = ModelHandle(file, layout, options, lambda _fraction: True, dry=True)
    model.image_batch = image_batch
    return closing(model)


def is_loadable(path: Path) -> bool:
    """Tell whether the file itself is sound, as far as the engine can tell without reading the weights."""
    try:
        with dry_model(GgufFile(path), Layout(), resolve(LoadOptions, {})):
            return True
    except LoadError:
        return False


def measure(
    file: GgufFile,
    layout: Layout,
    load: LoadOptions,
    cache: CacheOptions,
    image_batch: int = 0,
    draft: AskedDraft = None,
) -> ContextHandle:
    """Lay out one context, or an embedder if the model does not generate. It is closed, but has its sizes.

    They include the context that drafts for it, but not a draft model's weights.
    """
    with dry_model(file, layout, load, image_batch) as model:
        if file.is_mtp_only:
            return _laid_out(model, for_generation(model, for_mtp(cache), role=DraftRole(is_mtp=True)))
        if not context_params.generates(model):
            size = context_params.embedding_length(model, cache["n_ctx"])
            compute: ComputeOptions = {"n_threads": None, "flash_attn": cache["flash_attn"]}
            return _laid_out(model, context_params.for_embedding(model, compute, "mean", size))
        plan = plan_draft(draft, model)
        try:
            drafting = _drafting_memory(plan, cache)
        except Error:
            if draft != "auto":
                raise
            plan, drafting = plan_draft(draft, model, may_use_mtp=False), {}
        context = _laid_out(model, for_generation(model, cache, role=plan.role))
        for name, more in drafting.items():
            context.memory = with_more(context.memory, name, replace(more, weights=0))
        return context


def _laid_out(dry: ModelHandle, params: Params) -> ContextHandle:
    with closing(ContextHandle(dry, params)) as context:
        return context


def _drafting_memory(plan: DraftPlan, cache: CacheOptions) -> dict[str, Memory]:
    if not plan.weights:
        return {}
    is_mtp, weights = plan.method == "mtp", plan.weights
    options = for_mtp(cache) if is_mtp else for_draft(cache)
    with dry_model(weights.file, weights.layout, weights.options) as dry:
        return _laid_out(dry, for_generation(dry, options, role=DraftRole(is_mtp=is_mtp))).memory


def own_bytes(context: ContextHandle) -> dict[str, int]:
    """Return what a context adds to its model, on each device."""
    return {name: memory.cache + memory.compute for name, memory in context.memory.items()}


def _free_on(device: Device) -> int:
    """Return a device's free bytes. Some backends call all of their memory free."""
    return min(device.memory_free, device.memory_total - held_on(device.name))


def gpu_room(layout: Layout) -> dict[str, int]:
    """Return the bytes that may still be taken on each GPU."""
    devices = map(describe, layout.gpus)
    return {each.name: _free_on(each) - min(_MARGIN, each.memory_total // 4) for each in devices}


def _in_host(sizes: Mapping[str, int], layout: Layout) -> int:
    """Add up the bytes that come out of the available main memory."""
    names = [CPU, *(gpu.name for gpu in layout.gpus if gpu.takes_available_memory)]
    return sum(sizes.get(name, 0) for name in names)


def fits(more: Mapping[str, int], layout: Layout) -> bool:
    """Tell whether this many more bytes can be had on each device. Some GPUs take theirs from main memory."""
    room = gpu_room(layout)
    fits_host = _in_host(more, layout) <= host.available_memory()
    return fits_host and all(more.get(name, 0) <= max(0, room[name]) for name in room)


def fits_after(needed: Mapping[str, int], released: Mapping[str, int], layout: Layout) -> bool:
    """Tell whether the bytes that are needed can be had, once those that are released are free."""
    return fits({name: needed.get(name, 0) - released.get(name, 0) for name in {*needed, *released}}, layout)


def check_host_memory(what: str, needed: int) -> None:
    """Raise `DeviceError` if main memory is short.

    Linux grants more memory than it has, and ends the process when that is touched.
    """
    if needed > (available := host.available_memory()):
        message = "{} needs {:,} MiB of main memory, but {:,} MiB are available"
        raise DeviceMemoryError(worded(message, what, needed // _MIB, available // _MIB))


def _check_room(what: str, needed: Mapping[str, int], layout: Layout) -> None:
    """Raise `DeviceError` if a device that shares main memory is short. Its own allocation would not fail."""
    check_host_memory(what, _in_host(needed, layout))
    for device in (describe(gpu) for gpu in layout.gpus if gpu.is_metal):
        if (size := needed.get(device.name, 0)) > (free := _free_on(device)):
            message = "{} needs {:,} MiB on {}, but {:,} MiB of its working set are free"
            raise DeviceMemoryError(worded(message, what, size // _MIB, device.name, free // _MIB))


def open_context(model: ModelHandle, params: Params) -> ContextHandle:
    """Make a context, or raise a `DeviceError` that says what size would fit.

    Measuring reads the model's file again. If that has gone or changed, the engine's own failure must tell.
    """
    # Generous, in floats: keys and values, attention scores and masks, and recurrent state.
    per_token = 4 * model.n_layer * model.n_embd + params.n_ubatch * (model.n_head + 2)
    bound = 4 * (params.n_ctx * per_token + params.n_seq_max * model.n_layer * model.n_embd * 512)

    def resized(n_ctx: int) -> Params:
        copy = type(params).from_buffer_copy(params)
        copy.n_ctx = n_ctx
        return copy

    with allocating():
        try:
            on_metal = [_free_on(describe(gpu)) for gpu in model.layout.gpus if gpu.is_metal]
            if bound > min([host.available_memory(), *on_metal]) and model.file.is_unchanged:
                with dry_model(model.file, model.layout, model.options) as dry:
                    needed = _needs(dry, params)
                _check_room(worded("a context with `n_ctx={}`", params.n_ctx), needed, model.layout)
            return ContextHandle(model, params)
        except DeviceError as error:
            size = largest_size(model, range(CELLS, params.n_ctx, CELLS), resized, {})
            if size:
                advice = worded("The free memory holds a context of up to `n_ctx={}`.", size)
            else:
                advice = worded("Lower `n_ubatch` or `n_seq_max`, or free some memory.")
            raise DeviceMemoryError(worded("{}. {}", error, advice)) from None


def largest_size(
    model: ModelHandle,
    sizes: Sequence[int],
    params_for: Callable[[int], Params],
    released: Mapping[str, int],
    at_most: Callable[[int], Mapping[str, int]] | None = None,
) -> int | None:
    """Find the largest of these rising sizes of a context that fits, once the bytes `released` are free.

    `at_most` bounds the bytes of a size, for when the model's file can no longer be measured.
    """
    if not model.file.is_unchanged:
        return _largest(sizes, at_most, released, model.layout) if at_most else None
    with dry_model(model.file, model.layout, model.options) as dry:
        return _largest(sizes, lambda n_ctx: _needs(dry, params_for(n_ctx)), released, model.layout)


def longest_request(dry: ModelHandle, cache: CacheOptions, taken: Mapping[str, int]) -> int:
    """Return the most tokens of one request that would fit beside the bytes `taken`, or 0 if none would."""

    def params_for(n_ctx: int) -> Params:
        if context_params.generates(dry):
            return for_generation(dry, cache, n_ctx)
        return context_params.for_embedding(dry, cache, "mean", n_ctx)

    limit, released = context_params.n_ctx_limit(dry, cache), {name: -size for name, size in taken.items()}
    sizes = [*range(CELLS, limit, CELLS), limit]
    if not (size := _largest(sizes, lambda n_ctx: _needs(dry, params_for(n_ctx)), released, dry.layout)):
        return 0
    return min(size, _laid_out(dry, params_for(size)).max_length)


def _largest(
    sizes: Sequence[int],
    needs: Callable[[int], Mapping[str, int]],
    released: Mapping[str, int],
    layout: Layout,
) -> int | None:
    def overflows(n_ctx: int) -> bool:
        try:
            return not fits_after(needs(n_ctx), released, layout)
        except Error:
            return True

    if sizes and not overflows(sizes[-1]):
        return sizes[-1]
    n_fitting = bisect.bisect_left(sizes, True, key=overflows)
    return sizes[n_fitting - 1] if n_fitting else None


def _needs(dry: ModelHandle, params: Params) -> dict[str, int]:
    return own_bytes(_laid_out(dry, params))
