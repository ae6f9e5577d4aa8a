"""Checks where the user wants the weights."""

import copy
import functools
import math
import numbers
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from typing_extensions import TypedDict

from .._safe import workers
from .._safe.context_params import MAX_N_CTX
from .._safe.devices import DeviceHandle, default_gpus, engine, max_gpus
from .._safe.gguf_file import GgufFile
from .._safe.model import CPU, Layout, SplitMode
from .._util.options import Option, text
from .._util.wording import worded
from .devices import DeviceLike, describe, find, find_all, refusal

ALL_LAYERS = 2**16


class PlacementOptions(TypedDict, total=False):
    n_gpu_layers: Annotated[
        int | Literal["all", "auto"],
        Option("auto", "Layers on GPUs, the output layer counted. -1 is all; auto is as many as fit.", -1),
    ]
    devices: Annotated[
        Sequence[DeviceLike] | str | None,
        Option(None, "The GPUs to use. By default this machine's; auto adds those of connected workers."),
    ]
    replicas: Annotated[
        int,
        Option(1, "Copies of the weights. The GPUs are divided into this many groups, each with one.", 1, 64),
    ]
    tensor_split: Annotated[
        Sequence[float] | np.ndarray[Any, Any] | Mapping[Any, float] | None,
        Option(None, "Each GPU's share of the layers. By default, in proportion to free memory."),
    ]
    split_mode: Annotated[
        SplitMode | None, Option(None, "How to split across GPUs. By default layer, or none with `main_gpu`.")
    ]
    main_gpu: Annotated[
        DeviceLike | None,
        Option(
            None,
            "The one GPU of `split_mode` none, or the main one of row. An index counts in devices.",
            -math.inf,
        ),
    ]
    tensor_overrides: Annotated[
        Mapping[str, DeviceLike] | None,
        Option(None, "Regular expressions over tensor names, and the device for those that they match."),
    ]
    n_cpu_moe: Annotated[
        int | Literal["all"], Option(0, "Keep the experts of this many layers, from the first, on the CPU.")
    ]
    fit_ctx: Annotated[
        int | Mapping[str, Any] | None,
        Option(None, "The context that auto leaves room for: its `n_ctx`, or all its options.", 1, MAX_N_CTX),
    ]
    fit_growth: Annotated[
        int,
        Option(
            0,
            "Also leave room for it to grow to this many tokens, where that costs only experts.",
            0,
            MAX_N_CTX,
        ),
    ]


_O = TypeVar("_O", bound=PlacementOptions)


def names_gpus(options: PlacementOptions) -> bool:
    """Tell whether the options ask for GPUs, so that running without any would ignore them."""
    given = (options["tensor_split"], options["main_gpu"])
    named = any(backend.is_gpu for backend in _named(options) or ())
    return named or any(value is not None for value in given) or options["split_mode"] in ("row", "tensor")


def _named(options: PlacementOptions) -> list[DeviceHandle] | None:
    """Find the GPUs of `devices`. With "auto" and no worker, it is as if there were no such option."""
    named = options["devices"]
    if named == "auto":
        remote = workers.connected()
        return [gpu for gpu in default_gpus() if gpu.kind == "gpu"] + remote if remote else None
    return None if named is None else find_all(named)


def is_fitted(options: PlacementOptions) -> bool:
    """Tell whether there are GPUs, and their free memory decides how much goes on them."""
    return options["n_gpu_layers"] == "auto" and bool(_shares(options))


def may_choose_gpus(options: PlacementOptions) -> bool:
    """Tell whether no option says which GPUs to use, or how, so that a slow one may be left out."""
    given = (options["tensor_split"], options["split_mode"], options["main_gpu"], options["tensor_overrides"])
    return options["devices"] in (None, "auto") and all(value is None for value in given)


def replica_options(options: _O) -> list[_O]:
    """Divide the GPUs, in their order, into a group for each replica. Raises `DeviceError`."""
    count, split = options["replicas"], options["tensor_split"]
    if count == 1:
        return [options]
    by_name = {find(key).name: share for key, share in split.items()} if isinstance(split, Mapping) else None
    gpus = [gpu.name for gpu, share in _shares(options).items() if by_name is None or share]
    if len(gpus) < count:
        raise refusal(worded("`replicas={}` needs a GPU for each, but there are {} to use", count, len(gpus)))
    if options["n_gpu_layers"] == 0:
        raise refusal(worded("`replicas` cannot be honoured with `n_gpu_layers=0`: contexts share the CPU"))
    if any(find(device).is_gpu for device in (options["tensor_overrides"] or {}).values()):
        raise refusal(worded("with `replicas`, `tensor_overrides` can only keep tensors on the CPU"))
    each = [copy.copy(options) for _ in range(count)]
    for own, group in zip(each, np.array_split(gpus, count), strict=True):
        own["devices"] = names = group.tolist()
        own["tensor_split"] = split if by_name is None else [by_name[name] for name in names]
    return each


def warn_of_unused_gpu(options: Mapping[str, Any]) -> None:
    """Warn if the engine cannot use this machine's GPU, at the first load that would have used it."""
    if (
        options["n_gpu_layers"] == "auto"
        and options["devices"] in (None, "auto")
        and not options["vocab_only"]
    ):
        _warn_once()


@functools.cache
def _warn_once() -> None:
    if advice := engine().unused_gpu:
        warnings.warn(advice, RuntimeWarning, stacklevel=4)


def asked_layout(file: GgufFile, options: PlacementOptions) -> Layout:
    """Return the layout, with all layers offloaded for "auto".

    Raises `DeviceError` for what cannot be honoured.
    """
    asked = options["n_gpu_layers"]
    layers = asked if isinstance(asked, int) and 0 <= asked < ALL_LAYERS else ALL_LAYERS
    mode = options["split_mode"] or ("layer" if options["main_gpu"] is None else "none")
    shares = _shares(options)
    overrides = _cpu_experts(file, options["n_cpu_moe"]) | _overrides(file, options["tensor_overrides"] or {})
    targets = {backend.name: backend for backend in overrides.values() if backend.is_gpu}
    if not shares and (asked not in ("auto", 0) or names_gpus(options)):
        raise refusal("the options ask for layers on a GPU, but there is none to use")
    if layers == 0 and options["tensor_split"] is not None:
        raise refusal(worded("`tensor_split` has no layers to share out with `n_gpu_layers=0`"))

    main = _main_gpu(options, mode, list(shares))
    if mode == "none" and shares:
        if options["tensor_split"] is not None:
            raise refusal(
                worded('`tensor_split` cannot be honoured with `split_mode="none"`, which uses one GPU')
            )
        shares = {main or next(iter(shares)): None}
    if layers == 0 and not names_gpus(options):
        shares = {}  # or the engine would still set each GPU up, and send it prompts
    shares = {gpu: share for gpu, share in shares.items() if share != 0 or gpu is main}
    free = {gpu: describe(gpu).memory_free for gpu in [*shares, *targets.values()]}  # also checks each worker
    most = max(map(free.__getitem__, shares), default=0) or 1
    # In whole percent, so that a few kilobytes between equal cards do not move a layer.
    by_memory = {gpu: max(1, round(100 * free[gpu] / most)) for gpu in shares}
    weights = {gpu: by_memory[gpu] if share is None else share for gpu, share in shares.items()}
    weights |= {gpu: 0.0 for name, gpu in targets.items() if all(name != other.name for other in weights)}
    gpus, largest = tuple(weights), max(weights.values(), default=0) or 1
    _check_mode(mode, gpus, len(shares))
    return Layout(
        gpus=gpus,
        n_gpu_layers=layers if shares else 0,
        shares=tuple(weight / largest for weight in weights.values()),
        split_mode="layer" if mode == "none" else mode,  # the others have been left out, or given no share
        main_gpu=gpus.index(main) if main in gpus else 0,
        overrides=overrides,
    )


def _shares(options: PlacementOptions) -> dict[DeviceHandle, float | None]:
    """Return the GPUs in play, and each one's share if the user has set them."""
    split, named, main = options["tensor_split"], _named(options), options["main_gpu"]
    if named is not None:
        gpus = named
    elif isinstance(split, Mapping):
        gpus = find_all(split)
    else:  # a worker takes part only if an option reaches it
        gpus = default_gpus() + (workers.connected() if split is not None or main is not None else [])
    if not any(gpu.is_gpu for gpu in gpus) and split is None:
        return {}
    if not all(gpu.is_gpu for gpu in gpus):
        raise refusal(
            worded("only GPUs can be split across; `n_gpu_layers` leaves the other layers on the CPU")
        )
    if split is None:
        return dict.fromkeys(gpus)

    values = (
        list(split.values()) if isinstance(split, Mapping) else np.ravel(np.array(split, object)).tolist()
    )
    if not all(isinstance(value, numbers.Real) and not isinstance(value, bool) for value in values):
        raise TypeError(worded("`tensor_split` must hold numbers, not {!r}", values))
    if not all(0 <= value < 1e30 for value in values) or not any(values):
        raise refusal(
            worded("`tensor_split` needs finite shares, none negative and not all zero, not {}", values)
        )
    if len(values) > len(gpus):
        raise refusal(
            worded("`tensor_split` has {} shares, but there are {} GPUs to use", len(values), len(gpus))
        )
    owners = [gpu.name for gpu in (find_all(split) if isinstance(split, Mapping) else gpus)]
    given = dict(zip(owners, map(float, values), strict=False))
    if strangers := given.keys() - {gpu.name for gpu in gpus}:
        raise refusal(worded("`tensor_split` names {}, which is not in `devices`", strangers.pop()))
    return {gpu: given.get(gpu.name, 0.0) for gpu in gpus}


def _main_gpu(options: PlacementOptions, mode: SplitMode, gpus: list[DeviceHandle]) -> DeviceHandle | None:
    wanted = options["main_gpu"]
    if wanted is None:
        return None
    if mode not in ("none", "row"):
        raise refusal(worded('`main_gpu` has no effect with `split_mode="{}"`', mode))
    for index, gpu in enumerate(gpus):
        if index == wanted if isinstance(wanted, int) else gpu.name == find(wanted).name:
            return gpu
    raise refusal(
        worded("`main_gpu={!r}` is not one of the GPUs in use, {}", wanted, [gpu.name for gpu in gpus])
    )


def _check_mode(mode: SplitMode, gpus: tuple[DeviceHandle, ...], with_layers: int) -> None:
    if len(gpus) > max_gpus():
        raise refusal(f"the engine can use {max_gpus()} GPUs, not {len(gpus)}")
    # The engine would quietly split by layer instead.
    if mode == "row" and (lacking := [gpu.name for gpu in gpus if not gpu.splits_rows]):
        raise refusal(worded('the backend of {} lacks `split_mode="row"`', lacking[0]))
    if mode == "tensor" and (remote := [gpu.name for gpu in gpus if gpu.endpoint]):
        # It caches its graphs on the worker, which forgets them when any context frees memory.
        raise refusal(
            worded('`split_mode="tensor"` can abort on a worker such as {}; split by layer', remote[0])
        )
    if mode == "tensor" and with_layers < len(gpus):
        raise refusal(worded('`tensor_overrides` cannot add a GPU to `split_mode="tensor"`'))


def _overrides(file: GgufFile, given: Mapping[str, DeviceLike]) -> dict[str, DeviceHandle]:
    """Match here, and give the engine exact names: it would not say that a pattern matches nothing."""
    # A tied output head is a second copy of the embeddings, and goes by their name.
    names = {name: name for name in file.tensors}
    if "token_embd.weight" in names:
        names.setdefault("output.weight", "token_embd.weight")
    chosen: dict[str, DeviceHandle] = {}
    for pattern, device in given.items():
        try:
            search = re.compile(text("a pattern of tensor_overrides", pattern)).search
        except re.error as error:
            raise ValueError(
                worded("`tensor_overrides` has an invalid pattern, {!r}: {}", pattern, error)
            ) from None
        backend, matched = find(device), [actual for name, actual in names.items() if search(name)]
        if not matched:
            kinds = dict.fromkeys(re.sub(r"\.\d+\.", ".N.", name) for name in names)
            raise refusal(
                worded("`tensor_overrides` has {!r}, which matches none of {}", pattern, ", ".join(kinds))
            )
        chosen = dict.fromkeys(matched, backend) | chosen  # the first pattern wins
    return chosen


def _cpu_experts(file: GgufFile, n_layers: int | str) -> dict[str, DeviceHandle]:
    if n_layers and not file.experts:
        raise ValueError(worded("`n_cpu_moe` cannot be honoured: this model has no experts"))
    layers = [layer for layer in file.experts if isinstance(n_layers, str) or layer < n_layers]
    return dict.fromkeys((name for layer in layers for name in file.experts[layer]), find(CPU))
